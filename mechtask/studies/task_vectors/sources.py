"""Where task vectors come from: residuals (Hendel et al. 2023) or heads (Todd et al. 2023)."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mechtask.interventions.activation_pool import Vector
from mechtask.interventions.condition import Condition
from mechtask.interventions.edits import Edit, add, zero
from mechtask.interventions.intervention import Intervention
from mechtask.interventions.site import Site
from mechtask.prompts.selectors import LAST, Selector
from mechtask.studies.analysis import Analysis
from mechtask.studies.reading import read_means
from mechtask.studies.task_vectors.trials import try_each

POINT = "resid_post"
ByLayer = dict[int, Intervention]
"""For each layer, what puts a vector into the last token's residual after it."""
HeadMeans = Float[np.ndarray, "layer head d_head"]


def zero_shot(base: Condition) -> Condition:
    """Leaves out the demonstrations, and all that the base does to them. New label names stay."""
    labels = base.labels if base.renames_labels else "gold"
    return replace(base, shots=0, labels=labels, delete=None, intervention=Intervention())


def residual_vectors(
    dummy: Analysis, sources: Mapping[str, Selector], layers: Sequence[int]
) -> dict[str, ByLayer]:
    """Each seed's mean residual of each source, in its prompt with the dummy query."""
    spared = {name: selector.without_sinks() for name, selector in sources.items()}
    readings = read_means(dummy, spared, POINT, layers)
    seeds = tuple(readings.results.frame["seed"].tolist())
    found = {}
    for name, values in readings.values.items():
        if not readings.tokens[name].all():
            warnings.warn(f"Leaving out {name!r}: a seed's prompt has no such token.", stacklevel=2)
            continue
        found[name] = {
            layer: Intervention(
                (Implant(LAST, POINT, (layer,), None, seeds, Vector.of(values[:, 0, i])),)
            )
            for i, layer in enumerate(layers)
        }
    return found


@dataclass(frozen=True, repr=False)
class Implant(Edit):
    """Replaces activations by the vector of the prompt's seed."""

    seeds: tuple[int, ...]
    vectors: Vector

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.vectors, list(self.seeds), self.point

    def edited(self, activation: Tensor, site: Site) -> Tensor:
        own = [self.seeds.index(layout.prompt.seed) for layout in site.window.layouts]
        return self.vectors.values[own, None]


def function_vector(
    training: Analysis, top: int, examples: int, layers: Sequence[int]
) -> tuple[ByLayer, pd.DataFrame]:
    """One vector for all seeds, and each head's effect, with the `top` ones marked `picked`."""
    z = _last_token(training, "z").mean((0, 1))
    heads = list(product(range(z.shape[0]), range(z.shape[1])))
    shuffled = replace(training, base=replace(training.base, labels="shuffled"))
    shuffled = shuffled.changed(examples=examples)
    measured, before, after = try_each(shuffled, [_set_heads(z, [head]) for head in heads])
    axes = {"layer": range(z.shape[0]), "head": range(z.shape[1])}
    effects = measured.means(np.exp(after) - np.exp(before), axes)
    best = effects["estimate"].nlargest(top).index
    vector = _summed_output(training, z, [heads[i] for i in best])
    by_layer = {layer: add(LAST, vector, POINT, layer) for layer in layers}
    return by_layer, effects.assign(picked=effects.index.isin(best))


def _set_heads(z: HeadMeans, heads: Sequence[tuple[int, int]]) -> Intervention:
    patches = (zero(LAST, "z", *at) + add(LAST, z[at], "z", *at) for at in heads)
    return sum(patches, Intervention())


def _summed_output(
    training: Analysis, z: HeadMeans, heads: Sequence[tuple[int, int]]
) -> Float[np.ndarray, " d_model"]:
    """Sums what the heads write, through the model's own projections, which may be quantised.

    Gemma 2 and others normalise a layer's summed output, so heads that are run alone write too
    much. The whole layer's output is a weighted sum of theirs and the other heads', and that
    weight is the right scale. Without such a norm, it is 1.
    """

    def output(values: HeadMeans) -> Float[np.ndarray, "layer d_model"]:
        terms = (add(LAST, own, "z", layer) for layer, own in enumerate(values))
        # All of z is replaced, so the shortest prompt serves.
        base = replace(zero_shot(training.base), intervention=sum(terms, zero(LAST, "z")))
        one_prompt = replace(training, base=base).changed(
            seeds=training.draws.seeds[:1], examples=1
        )
        return _last_token(one_prompt, "attn_out")[0, 0]

    picked = np.zeros_like(z)
    for head in heads:
        picked[head] = z[head]
    bias = output(np.zeros_like(z))
    own, others, whole = (output(values) - bias for values in (picked, z - picked, z))
    weights = np.linalg.pinv(np.stack([own, others], -1)) @ whole[..., None]
    return (weights[:, 0] * own).sum(0)


def _last_token(analysis: Analysis, point: str) -> Float[np.ndarray, "seed example layer ..."]:
    return read_means(analysis, {"last": LAST}, point).values["last"]
