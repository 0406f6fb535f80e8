"""A decoder with hooks on the heads' outputs and the residual stream, for copies of one run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from mechtask.backends.fused.attention import Queries
from mechtask.backends.fused.decoder import Attend, Decoder, Logits, Residual, RunLayer
from mechtask.interventions.term import Hook

_POINT = re.compile(r"blocks\.(\d+)\.(?:attn\.)?hook_(z|resid_post)")


class EditedDecoder:
    """The tokens must be `copies` runs of one length, in order, and all of them must be read.

    Each hook then sees its activation as [copy, token, ...], as it would in a batch.
    """

    def __init__(self, decoder: Decoder, hooks: Iterable[Hook], copies: int) -> None:
        self._decoder, self._copies = decoder, copies
        self.depth, self.device = decoder.depth, decoder.device
        self._hooks: dict[tuple[int, str], list[Callable[..., Any]]] = defaultdict(list)
        for name, function in hooks:
            point = _POINT.fullmatch(name)
            assert point, f"the fused step has no {name}"
            self._hooks[int(point[1]), point[2]].append(function)

    def start(
        self,
        ids: Int[np.ndarray, " token"],
        positions: Int[np.ndarray, " token"],
        reads: Int[np.ndarray, " read"],
    ) -> tuple[Residual, RunLayer]:
        assert len(reads) == len(ids)
        embedded, run_layer = self._decoder.start(ids, positions, reads)

        def edited_layer(index: int, residual: Residual, attend: Attend) -> Residual:
            def edited_attend(queries: Queries, *rest: Any, **settings: Any) -> Tensor:
                z = attend(queries, *rest, **settings).reshape(queries.shape)
                return self._edited(index, "z", z).flatten(1)

            return self._edited(index, "resid_post", run_layer(index, residual, edited_attend))

        return embedded, edited_layer

    def unembed(self, residual: Residual) -> Logits:
        return self._decoder.unembed(residual)

    def _edited(
        self, layer: int, point: str, activation: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "token ..."]:
        by_copy = activation.unflatten(0, (self._copies, -1))
        for function in self._hooks[layer, point]:
            by_copy = function(by_copy, hook=None)
        return by_copy.flatten(0, 1)
