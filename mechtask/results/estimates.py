"""From rows of results to figures with intervals. `rows` are one model, task and condition's."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mechtask.errors import MechtaskError
from mechtask.results.records import PLAN_COLUMNS, SCORE_COLUMNS
from mechtask.results.statistics import SHARE, SHARE_DIFFERENCE, Estimate, crossed_mean
from mechtask.results.versions import CELL

_BUILT_IN = ("accuracy", "choice_accuracy", "non_label", "margin", "logprob")
_SHARES = _BUILT_IN[:3]
_COLUMNS = {"accuracy": "correct", "choice_accuracy": "choice_correct"}
_RESERVED = {
    *("model", "task", *PLAN_COLUMNS, *_BUILT_IN, "majority", "seeds", "examples", "cells"),
    *("estimate", "accuracy_gold_in_demos", "accuracy_gold_not_in_demos"),
    *("baseline", "difference", "p", "p_holm", "same_cells"),
} - set(SCORE_COLUMNS)


def check_extra_columns(names: Iterable[str]) -> None:
    """A user's metric under one of our names would hide our figure, or be hidden by it."""
    if taken := sorted(_RESERVED.intersection(names)):
        raise MechtaskError(f"Results already use the name {taken[0]!r}. Rename that metric.")


def metric_names(frame: pd.DataFrame) -> list[str]:
    """The built-in metrics, then the users' columns that hold one number per row."""
    extras = frame.drop(columns=["model", "task", *PLAN_COLUMNS, *SCORE_COLUMNS], errors="ignore")
    kinds = ("floating", "integer", "mixed-integer-float", "boolean")
    return [*_BUILT_IN, *(c for c in extras if pd.api.types.infer_dtype(extras[c]) in kinds)]


def check_metric(frame: pd.DataFrame, metric: str) -> None:
    if metric not in metric_names(frame):
        raise MechtaskError(f"There is no metric {metric!r}. Choose from {metric_names(frame)}.")


def mean_of(rows: pd.DataFrame, metric: str) -> Estimate:
    bounds = SHARE if _is_share(rows, metric) else None
    return crossed_mean(_grid(_cells(rows), _values(rows, metric)), bounds)


def difference_of(a: pd.DataFrame, b: pd.DataFrame, metric: str) -> Estimate:
    """`a` minus `b`, on the seeds and examples that both have."""
    cells, in_a, in_b = np.intersect1d(_cells(a), _cells(b), return_indices=True)
    grid = _grid(cells, _values(a, metric)[in_a] - _values(b, metric)[in_b])
    return crossed_mean(grid, SHARE_DIFFERENCE if _is_share(a, metric) else None)


def same_cells(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    return np.array_equal(np.sort(_cells(a)), np.sort(_cells(b)))


def interval(estimate: Estimate, name: str = "estimate") -> dict[str, float]:
    """The columns `estimate, low, high`, or `NAME, NAME_low, NAME_high`."""
    prefix = "" if name == "estimate" else f"{name}_"
    names = (name, f"{prefix}low", f"{prefix}high")
    return {column: float(figure) for column, figure in zip(names, estimate[:3], strict=True)}


def describe(rows: pd.DataFrame, metrics: list[str]) -> dict[str, float]:
    """One condition's own part of a summary."""
    figures: dict[str, float] = {}
    for metric in metrics:
        figures |= interval(mean_of(rows, metric), metric)
    closed = rows["choice"].notna().any()
    return figures | {
        "majority": rows["label"].value_counts(normalize=True).max() if closed else np.nan,
        "visible_tokens": rows["visible_tokens"].mean(),
        "accuracy_gold_in_demos": rows["correct"][rows["gold_in_demos"]].mean(),
        "accuracy_gold_not_in_demos": rows["correct"][~rows["gold_in_demos"]].mean(),
        "seeds": rows["seed"].nunique(),
        "examples": rows["example"].nunique(),
        "cells": len(rows),
    }


def _is_share(rows: pd.DataFrame, metric: str) -> bool:
    return metric in _SHARES or pd.api.types.infer_dtype(rows[metric]) == "boolean"


def _values(rows: pd.DataFrame, metric: str) -> Float[np.ndarray, " row"]:
    if metric == "non_label":
        return np.where(rows["choice"].isna(), np.nan, rows["prediction"].isna())
    return rows[_COLUMNS.get(metric, metric)].to_numpy(dtype=float, na_value=np.nan)


def _cells(rows: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Seed and example as one number, which pairs up far faster than a merge of frames."""
    seed, example = (rows[axis].to_numpy(np.int64) for axis in CELL)
    return (seed << 32) + example


def _grid(
    cells: Int[np.ndarray, " row"], values: Float[np.ndarray, " row"]
) -> Float[np.ndarray, "seed example"]:
    (seed, seeds), (example, examples) = map(pd.factorize, np.divmod(cells, 1 << 32))
    grid = np.full((len(seeds), len(examples)), np.nan)
    grid[seed, example] = values
    return grid
