"""The fused step: knockouts on a tree of tokens, without building a pattern or firing a hook."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechtask.backends.base import State, TokenRun
from mechtask.backends.fused.attention import KeysAndValues, Queries, TreeAttention
from mechtask.backends.fused.decoder import Decoder, Logits, Residual
from mechtask.backends.fused.edited import EditedDecoder
from mechtask.backends.fused.threads import deal, in_step, split, thread_count
from mechtask.backends.fused.token_tree import TokenTree
from mechtask.backends.kv_cache import KVCache
from mechtask.backends.transfer import to_device
from mechtask.errors import MechtaskError
from mechtask.interventions.intervention import Intervention
from mechtask.interventions.knockout import Knockout, in_layer
from mechtask.interventions.term import Hook
from mechtask.prompts.layout import Layout


@dataclass(frozen=True)
class FusedKVCache(KVCache):
    """One tensor per layer holds keys and values. Keys are rotated already."""

    mixes_positions: bool = False
    """Whether a slot holds another token in each head, as after key-norm eviction."""


class FusedBackend:
    def __init__(self, decoder: Decoder, token_budget: int) -> None:
        """`token_budget` is for each thread."""
        self._decoder, self._threads = decoder, thread_count(decoder.device)
        self.token_budget = token_budget * self._threads

    def extend(
        self,
        state: State,
        layouts: Sequence[Layout],
        runs: Sequence[TokenRun],
        intervention: Intervention,
    ) -> tuple[State, Logits]:
        shares = deal([len(run) for run in runs], self._threads)
        threads = [
            self._extend(
                _own(state, share),
                [layouts[i] for i in share],
                [runs[i] for i in share],
                intervention,
            )
            for share in shares
        ]
        (results,) = in_step(threads)
        caches, residuals = zip(*results, strict=True)
        order = np.argsort(np.concatenate(shares))
        cache = KVCache.joined(caches)
        cache = replace(cache, histories=[cache.histories[i] for i in order])
        residual = torch.cat(residuals)
        return state.after(runs, cache), self._unembed(residual[to_device(order, residual.device)])

    def score(
        self, state: State, layouts: Sequence[Layout], interventions: Sequence[Intervention]
    ) -> Iterator[tuple[int, Logits]]:
        starts = state.starts(len(layouts))
        sizes = [len(each.prompt) - start for each, start in zip(layouts, starts, strict=True)]
        threads = [
            self._score(_own(state, range(len(layouts))[part]), layouts[part], interventions)
            for part in split(sizes, self._threads)
        ]
        for results in in_step(threads):
            yield results[0][0], self._unembed(torch.cat([residual for _, residual in results]))

    def score_copies(
        self,
        state: State,
        layouts: Sequence[Layout],
        intervention: Intervention,
        hooks: Iterable[Hook],
    ) -> Logits:
        """Scores copies of a prompt with one answer, of which `state` lacks only the last token.

        The `hooks`, at z and resid_post, may treat each copy differently.
        """
        tree = _tree(state, layouts, None, [intervention], apart=True)
        edited = FusedBackend(EditedDecoder(self._decoder, hooks, len(layouts)), len(tree.ids))
        ((_, residual),) = edited._run(state, tree, tree.reads, [intervention])
        return self._unembed(residual)

    def _extend(
        self,
        state: State,
        layouts: Sequence[Layout],
        runs: Sequence[TokenRun],
        intervention: Intervention,
    ) -> Iterator[tuple[FusedKVCache, Residual]]:
        """Yields once, so that a thread can run it."""
        tree = _tree(state, layouts, [[run] for run in runs], [intervention])
        layer_kv: list[KeysAndValues] = []
        reads = np.array([path[-1] for path in tree.paths])
        ((_, residual),) = self._run(state, tree, reads, [intervention], layer_kv)
        yield FusedKVCache(layer_kv, tree.paths), residual

    def _score(
        self, state: State, layouts: Sequence[Layout], interventions: Sequence[Intervention]
    ) -> Iterator[tuple[int, Residual]]:
        """Builds the tree at once, and computes when it is iterated."""
        tree = _tree(state, layouts, None, interventions)
        return self._run(state, tree, tree.reads, interventions)

    @torch.no_grad()
    def _run(
        self,
        state: State,
        tree: TokenTree,
        reads: Int[np.ndarray, " read"],
        interventions: Sequence[Intervention],
        keep: list[KeysAndValues] | None = None,
    ) -> Iterator[tuple[int, Residual]]:
        """The last residual at `reads`. Interventions share it until they differ."""
        read_slots, read_order = np.unique(reads, return_inverse=True)
        depth, attention = self._decoder.depth, _Attention(state, tree, read_slots, keep)
        embedded, run_layer = self._decoder.start(
            tree.ids, tree.positions[tree.cached :], read_slots - tree.cached
        )

        def branches(layer: int, members: Iterable[int]) -> list[list[int]]:
            """The largest comes first and so waits longest, and few residuals are held at once."""
            alike = defaultdict(list)
            for member in members:
                alike[in_layer(interventions[member].knockouts, layer)].append(member)
            return sorted(alike.values(), key=len, reverse=True)

        pending = [(0, embedded, group) for group in branches(0, range(len(interventions)))]
        while pending:
            layer, residual, members = pending.pop()
            active, last = in_layer(interventions[members[0]].knockouts, layer), layer == depth - 1
            residual = run_layer(layer, residual, partial(attention, layer, active, last))
            if last:
                residual = residual[to_device(read_order, residual.device)]
                yield from ((member, residual) for member in members)
            else:
                pending += [(layer + 1, residual, group) for group in branches(layer + 1, members)]

    @torch.no_grad()
    def _unembed(self, residual: Residual) -> Logits:
        return self._decoder.unembed(residual)


class _Attention:
    """Attends from a tree's new tokens to those and to the cached ones, in any layer."""

    def __init__(
        self,
        state: State,
        tree: TokenTree,
        read_slots: Int[np.ndarray, " read"],
        keep: list[KeysAndValues] | None,
    ) -> None:
        self._cache, self._keep, self._length = state.kv_cache, keep, tree.positions.max() + 1

        @lru_cache(maxsize=4)
        def planned(
            active: tuple[Knockout, ...],
            last: bool,
            window: int | None,
            heads: int,
            kv_heads: int,
            dtype: torch.dtype,
            device: torch.device,
        ) -> TreeAttention:
            mask = tree.attention_mask(
                read_slots if last else tree.new_slots, active, heads, window
            )
            return TreeAttention(mask, heads, kv_heads, torch.empty(0, dtype=dtype, device=device))

        self._planned = planned

    def __call__(
        self,
        layer: int,
        active: tuple[Knockout, ...],
        last: bool,
        queries: Queries,
        kv: KeysAndValues,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Float[Tensor, " head"] | None = None,
    ) -> Float[Tensor, "row head*d_head"]:
        if window is not None and window >= self._length:
            window = None
        if window is not None and self._cache and self._cache.mixes_positions:
            raise MechtaskError(
                f"This model's sliding window has {window:,} tokens, and key-norm eviction needs "
                "prompts that fit into it. Use fewer shots, or another rule."
            )
        kv = torch.cat([self._cache.layer_kv[layer], kv] if self._cache else [kv])
        if self._keep is not None:
            self._keep.append(kv)
        heads, kv_heads = queries.shape[1], kv.shape[1] // 2
        attention = self._planned(active, last, window, heads, kv_heads, kv.dtype, kv.device)
        return attention(queries, kv, scale, softcap, sinks)


def _own(state: State, sequences: Sequence[int]) -> State:
    """Returns the state of one thread's sequences, without the slots of the others."""
    own = state.take(sequences)
    return State(own.lengths, own.kv_cache and own.kv_cache.compacted())


def _tree(
    state: State,
    layouts: Sequence[Layout],
    runs: Sequence[Sequence[TokenRun]] | None,
    interventions: Sequence[Intervention],
    apart: bool = False,
) -> TokenTree:
    kv_cache = state.kv_cache
    histories = list(kv_cache.histories) if kv_cache else [np.empty(0, dtype=np.int64)]
    selectors = dict.fromkeys(s for intervention in interventions for s in intervention.selectors)
    return TokenTree(
        layouts,
        histories * len(layouts) if len(histories) == 1 else histories,
        kv_cache.size if kv_cache else 0,
        runs,
        list(selectors),
        apart,
    )
