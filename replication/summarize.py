"""Turns the replication's stored runs into the CSV files beside its page. They hold no rows."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

import mechtask as mt
from mechtask.results.estimates import paired
from mechtask.results.precision import forecast
from mechtask.results.report.data import ReportData
from mechtask.results.report.tables import table_views
from mechtask.results.report.verdicts import MARGIN, against_majority, judge_all
from mechtask.results.statistics import clustered_mean, holm
from replication import plan
from replication.page import FOLDER

METRICS = "accuracy", "choice_accuracy"
_RUN = ["model", "task"]
_OF_SEVERAL_RUNS = "accuracy", "contrasts", "skill"
_FINDINGS = {
    "patching": {"patching": "Patching"},
    "compression": {"compression": "Accuracy", "cache": "Size"},
    "discovery": {
        "discovery": "Accuracy",
        "divergence": "Divergence",
        "discovered-roles": "The roles",
    },
}
"""For each part, its CSV files and how the title of each one's finding begins."""


def accuracies(results: mt.Results) -> pd.DataFrame:
    names = ["model", "task", "condition"]
    sizes = results.frame.groupby(names)["seed"].agg(seeds="nunique", rows="size").reset_index()
    return pd.concat(results.estimate(m).assign(metric=m) for m in METRICS).merge(sizes, on=names)


def skill(results: mt.Results, task: mt.Task) -> pd.DataFrame:
    """The full prompt's lead over always answering the commonest label of its examples.

    `majority` is the commonest label's share of all the test rows.
    """
    rows = results.frame.query("condition == 'Normal ICL'")
    majority = pd.Series([row["label"] for row in task.test]).value_counts(normalize=True).max()
    lead, seeds = against_majority(rows)[0]._asdict(), rows["seed"].nunique()
    return pd.DataFrame([_run_of(results) | {"seeds": seeds, "majority": majority} | lead])


def contrasts(results: mt.Results, task: mt.Task) -> pd.DataFrame:
    """The planned contrasts of one metric are one family for Holm's correction."""
    rows, records = dict(iter(results.frame.groupby("condition"))), []
    for question, pairs in plan.CONTRASTS.items():
        for metric, (a, b) in product(METRICS, pairs):
            sample = paired(rows[a], rows[b], metric)
            needed = forecast(sample, plan.PER_SEED, len(task.test)).seeds_for(MARGIN)
            records.append(
                _run_of(results)
                | {"question": question, "a": a, "b": b}
                | {"metric": metric, "seeds": len(set(sample.seeds))}
                | {k: float(v) for k, v in clustered_mean(*sample)._asdict().items()}
                | {"seeds_needed": needed}
            )
    frame = pd.DataFrame(records)
    return frame.assign(p_holm=frame.groupby("metric")["p"].transform(holm))


def tables(results: mt.Results) -> pd.DataFrame:
    return pd.concat(
        results.table(table, metric).assign(table=table.paper_table, metric=metric)
        for table in results.tables
        for metric in (*METRICS, "calibrated_accuracy")
    )


def claims(results: mt.Results) -> Iterator[dict[str, Any]]:
    data = ReportData(results)
    (((model, _), verdicts),) = judge_all(data, table_views(data)).items()
    for claim, verdict in verdicts.items():
        yield (
            {"model": model, "table": claim.table}
            | {"claim": claim.statement, "contrast": claim.contrast}
            | {name: float(value) for name, value in verdict.accuracy._asdict().items()}
            | {"outcome": verdict.outcome, "remark": verdict.remark}
        )


def summaries(part: str, results: mt.Results, data: Path) -> dict[str, pd.DataFrame]:
    """One part's rows of the CSV files, by the files' names."""
    if part in _FINDINGS:
        return {name: _finding(results, title) for name, title in _FINDINGS[part].items()}
    task = mt.load_task(_run_of(results)["task"], data)
    if part == "tables":
        frames = {"tables": tables(results), "claims": pd.DataFrame(claims(results))}
    else:
        frames = {"accuracy": accuracies(results), "contrasts": contrasts(results, task)}
    return frames | {"skill": skill(results, task)}


def write_summaries(part: str, out: Path, data: Path, folder: Path = FOLDER) -> None:
    """Replaces one part's rows in the CSV files, and leaves those of the other parts."""
    for name, frame in summaries(part, mt.load_results(out), data).items():
        path = folder / f"{name}.csv"
        frame["model"] = frame["model"].str.split("/").str[-1]
        if name in _OF_SEVERAL_RUNS:
            stored = pd.read_csv(path)
            own = (stored[_RUN] == frame[_RUN].iloc[0]).all(axis="columns")
            frame = pd.concat([frame, stored[~own]]).sort_values(_RUN, kind="stable")
        frame.to_csv(path, index=False, float_format="%.4g")
        print(f"Wrote the rows of {part} to {path}")


def _run_of(results: mt.Results) -> dict[str, Any]:
    return {name: results.frame[name].unique().item() for name in _RUN}


def _finding(results: mt.Results, title: str) -> pd.DataFrame:
    (finding,) = (each for each in results.findings if each.title.startswith(title))
    return finding.frame.assign(model=finding.model, caption=finding.caption)
