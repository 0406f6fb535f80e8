"""Task vectors: can one vector from a few-shot prompt stand in for its demonstrations?"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import pandas as pd

from mechtask.errors import MechtaskError
from mechtask.interventions.term import Indices, as_indices, existing
from mechtask.loading.outline import encoder_of, outline_of
from mechtask.loading.tl_compat import Model
from mechtask.prompts.selectors import LAST
from mechtask.results import estimates
from mechtask.results.finding import Finding
from mechtask.run.config import RunOptions
from mechtask.studies.analysis import Analysis, Base, Measured, change_in
from mechtask.studies.heldout import on_heldout_rows
from mechtask.studies.sweeps import Roles, named_roles
from mechtask.studies.task_vectors.sources import (
    ByLayer,
    function_vector,
    residual_vectors,
    zero_shot,
)
from mechtask.studies.task_vectors.trials import try_each
from mechtask.tasks.task import Task
from mechtask.wording import counted, option

ZERO_SHOT, NORMAL = "zero-shot", "normal ICL"
HENDEL, TODD = "last token (Hendel)", "top heads (Todd)"


def task_vectors(
    model: Model,
    task: Task,
    roles: Roles = ("indicator", "label", "template", "stopword", "content"),
    *,
    layers: Indices = None,
    top_heads: int = 10,
    train_examples: int = 8,
    head_examples: int = 3,
    base: Base = None,
    **options: Unpack[RunOptions],
) -> list[Finding]:
    """Puts vectors from few-shot prompts into zero-shot ones: Hendel's, Todd's and one per role.

    Each vector goes into the residual stream of the prompt's last token, after one layer.

    - Hendel et al. (2023): for each seed, the last token's residual in the few-shot prompt, with a
      training row as a dummy query, takes the place of the residual.
    - A role: the mean residual of its tokens in the same prompt takes that place. This also
      changes what the token is, so a poor score does not show that the role lacks the task.
    - Todd et al. (2023): the top heads' mean outputs at the last token are added. A head is ranked
      by the gain in the gold answer's probability when its mean is patched into prompts with
      shuffled labels. The vector is the same for all seeds, so its interval covers test rows only.

    Each method gets the layer with the highest gold log-probability. Layers and heads are picked on
    training rows, so their findings are in-sample, and only the picked ones meet the test rows.

    It returns findings on accuracy, log-probability, the layers and, with `top_heads`, the heads.
    The column `gain` is the paired difference from zero-shot. A call that names no size runs 5
    seeds, each with 20 examples of its own.

    Args:
        model: The model to study.
        task: The task to run it on.
        roles: The roles whose mean residuals are tried as vectors, as names or selectors.
        layers: The layers that each vector's layer is picked from. By default all are tried.
        top_heads: How many heads make Todd's vector. With 0, that method is left out.
        train_examples: How many training rows the layers are picked on.
        head_examples: How many of those rows the heads are ranked on. The default suits a CPU and
            ranks them roughly, so raise it before you name a head.
        base: A condition that shapes the prompts. Its intervention, deletions and wrong labels
            act on the few-shot prompts only. The zero-shot prompt has the instruction unless this
            removes it.
        **options: The size of the run and how it is computed, as for `mt.evaluate`.

    Example:
        >>> accuracy, logprob, layers, heads = mt.task_vectors(model, task)
    """
    analysis = Analysis.in_stages(model, task, base, options)
    _check(analysis, top_heads, min(train_examples, head_examples))
    tried = existing(as_indices(layers, "layers"), model.cfg.n_layers, "layer")
    sources = {f"mean of {name}": selector for name, selector in named_roles(roles).items()}
    dummy, training = _training(analysis, train_examples)
    for each in (analysis, training):
        _check_last_tokens(each)

    vectors = residual_vectors(dummy, {HENDEL: LAST, **sources}, tried)
    if top_heads:
        by_layer, heads = function_vector(training, top_heads, head_examples, tried)
        vectors = {HENDEL: vectors[HENDEL], TODD: by_layer} | vectors
    bare = zero_shot(analysis.base)
    curves = _by_layer(replace(training, base=bare), vectors)
    picked = dict(curves.loc[curves["picked"], ["method", "layer"]].to_numpy())
    conditions = {
        name: replace(bare, intervention=vectors[name][layer]) for name, layer in picked.items()
    }
    measured = analysis.measure({ZERO_SHOT: bare, NORMAL: None, **conditions})

    settings = tried, top_heads, train_examples, head_examples
    report = partial(analysis.report, measured, settings=settings)
    rows = counted(len(training.draws.order), "training row")
    findings = _findings(report, measured, picked, curves, rows, bool(task.labels))
    if top_heads:
        rows = counted(min(head_examples, len(training.draws.order)), "training row")
        caption = (
            f"On {rows} with shuffled labels, one head at a time is set to its mean over clean "
            f"prompts. The top {top_heads} make the vector, which is judged on"
        )
        unit = "change in gold probability"
        title, drawing = "Task vectors: Todd's heads", {"x": "head", "series": "layer"}
        findings.append(
            report("task vector heads", title, caption, heads, "heatmap", unit=unit, **drawing)
        )
    return findings


def _check(analysis: Analysis, top_heads: int, rows: int) -> None:
    heads = analysis.model.cfg.n_layers * analysis.model.cfg.n_heads
    if not 0 <= top_heads <= heads:
        raise MechtaskError(f"The model has {heads} heads, so {top_heads} cannot be the top ones.")
    if rows < 1:
        raise MechtaskError(f"Layers and heads are picked on 1 training row or more, not {rows}.")
    if not analysis.base.shots:
        raise MechtaskError("Task vectors come from demonstrations. Ask for at least 1 shot.")
    if top_heads and analysis.base.shots == 1:
        raise MechtaskError(
            "Heads are ranked with shuffled labels, and one label cannot be shuffled. Use more "
            f"shots, or leave Todd's method out with {option('top_heads', 0)}."
        )
    if top_heads:
        _check_shuffling(analysis)


def _check_last_tokens(analysis: Analysis) -> None:
    """Interventions spare position 0, so a prompt of one token would get no vector."""
    model, variant = analysis.model, zero_shot(analysis.base).variant
    for seed in analysis.draws.seeds:
        built = analysis.draws.prompts(seed, variant, outline_of(model), encoder_of(model))
        for prompt in built.by_example.values():
            if not LAST.without_sinks().count(prompt):
                raise MechtaskError(
                    f"Without demonstrations, {prompt.name} ends in an attention sink, which "
                    "cannot take a vector. Give the task an instruction or a cue."
                )


def _check_shuffling(analysis: Analysis) -> None:
    """Heads are ranked by what they restore, so the shuffled prompts must have lost something."""

    def labels(kind: Any, seed: int) -> list[str]:
        demos = analysis.draws.demos(seed, analysis.base)
        return replace(analysis.base, labels=kind).shown_labels(demos, seed, analysis.task)

    seeds = analysis.draws.seeds
    alike = [s for s in seeds if labels("shuffled", s) == labels(analysis.base.labels, s)]
    if len(alike) == len(seeds):
        raise MechtaskError(
            "Heads are ranked with shuffled labels, and here those are the clean prompts' labels. "
            f"Use unshuffled demonstrations of several classes, or {option('top_heads', 0)}."
        )
    if alike:
        warnings.warn(
            f"Shuffling leaves the labels of seeds {alike} as they are, which dilutes the heads' "
            f"effects. {option('balanced', True)} avoids that.",
            stacklevel=4,
        )


def _training(analysis: Analysis, count: int) -> tuple[Analysis, Analysis]:
    """Gives the dummy query, and other rows to pick on, since a vector may hold its answer."""
    plain, train = analysis.changed(metrics=None), [analysis.task.train]
    dummy = on_heldout_rows(plain, "dummy query", train, 1, analysis.draws.seeds)
    both = on_heldout_rows(plain, "training rows", train, count + 1, analysis.draws.seeds)
    rows = both.draws.pool[1:]
    if not rows:
        raise MechtaskError(
            f"{analysis.task.name} has no training row left besides the demonstrations and the "
            "dummy query. Use fewer seeds or shots, or add rows."
        )
    return dummy, both.changed(queries=rows)


def _by_layer(training: Analysis, vectors: Mapping[str, ByLayer]) -> pd.DataFrame:
    measured, before, after = try_each(
        training, [v for each in vectors.values() for v in each.values()]
    )
    curves = measured.means(
        after - before, {"method": list(vectors), "layer": list(vectors[HENDEL])}
    )
    return curves.assign(picked=curves.index.isin(curves.groupby("method")["estimate"].idxmax()))


def _findings(
    report: "partial[Finding]",
    measured: Measured,
    picked: Mapping[str, int],
    curves: pd.DataFrame,
    rows: str,
    has_labels: bool,
) -> list[Finding]:
    def tested(metrics: list[str]) -> pd.DataFrame:
        baseline = measured.rows(ZERO_SHOT)
        return pd.DataFrame(
            {"method": name, "measure": metric.replace("_", " "), "layer": picked.get(name)}
            | estimates.interval(estimates.mean_of(measured.rows(name), metric))
            | estimates.interval(
                estimates.difference_of(measured.rows(name), baseline, metric), "gain"
            )
            for metric in metrics
            for name in measured.names
        ).astype({"layer": float})

    places = ", ".join(f"{name} {layer}" for name, layer in picked.items())
    caption = (
        f"A vector goes into a zero-shot prompt's last token, after a layer picked on {rows}: "
        f"{places}. Judged on"
    )
    accuracy = tested(["accuracy", "choice_accuracy"] if has_labels else ["accuracy"])
    return [
        report(
            "task vectors",
            "Task vectors: accuracy",
            caption,
            accuracy,
            "bars",
            x="method",
            series="measure",
            unit="share of test rows",
        ),
        report(
            "task vectors logprob",
            "Task vectors: log-probability",
            caption,
            tested(["logprob"]),
            "bars",
            x="method",
            unit="gold log-probability (nats)",
        ),
        report(
            "task vector layers",
            "Task vectors: layers",
            f"Against zero-shot, on {rows}. Each method's highest layer is picked, and judged on",
            curves,
            "lines",
            x="layer",
            series="method",
            unit=change_in("logprob"),
        ),
    ]
