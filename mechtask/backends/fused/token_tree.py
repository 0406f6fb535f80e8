"""A batch as a tree of tokens: no padding, and whatever sequences share is there once."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Int

from mechtask.backends.base import TokenRun
from mechtask.backends.fused.attention_mask import AttentionMask
from mechtask.backends.kv_cache import Slots
from mechtask.interventions.knockout import HiddenPairs, Knockout, hidden_pairs, nothing_to_see
from mechtask.prompts.layout import Layout, padded
from mechtask.prompts.prompt import Answer
from mechtask.prompts.selectors import Selector

ABSENT = -1

# Each group gets a copy of the prefix's keys, and each of its rows meets all of the group's keys.
_GROUP_TOKENS, _GROUPS = 32, 32
_LARGE_TREE = 3072  # tokens; only a GPU gets more, and it prefers a few large groups
_KEY_MULTIPLE = 16  # vector units and GPU kernels work on whole multiples
_KIND_BITS = 26

Rows = Int[np.ndarray, " row"]
ByKey = Int[np.ndarray, "group key"]


class TokenTree:
    """New tokens get the slots from `cached` on, in depth-first order.

    Two tokens share a slot only if they follow the same tokens and every selector treats them
    alike, so that they are equal under each of the interventions.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        histories: Sequence[Slots],
        cached: int,
        runs: Sequence[Sequence[TokenRun]] | None,
        selectors: Sequence[Selector],
        apart: bool = False,
    ) -> None:
        """`runs` holds, for each layout, one or more alternative continuations of its history.

        None stands for the rest of each prompt, followed by each of its branches. With `apart`,
        the layouts share no new token, and keep their order.
        """
        self.cached, self._layouts, self._histories = cached, layouts, histories
        self._prompts = [layout.prompt for layout in layouts]
        self._starts = np.array([len(history) for history in histories])
        self._sizes = np.array([len(prompt.ids) for prompt in self._prompts])
        self._offsets = np.cumsum(self._sizes + 1) - self._sizes - 1
        masks = cache(lambda selector: [layout.mask(selector) for layout in layouts])
        self._flags = cache(lambda selector: np.concatenate(masks(selector)))
        """A selector's masks end to end. A token's index into these is its place."""

        # Seeds can have the same demonstrations, and still hide different tokens of them.
        def beginning(i: int, length: int) -> Hashable:
            return histories[i][:length].tobytes(), *[own[i][:length].tobytes() for own in picked]

        picked = [masks(selector) for selector in selectors]
        self._history_of = _first_alike(map(beginning, range(len(layouts)), map(len, histories)))
        self._prefix_of = self._history_of.copy()
        distinct = np.unique(self._history_of)
        shared = [min(self._starts[i], self._prompts[i].query_start) for i in distinct]
        self._prefix_of[distinct] = _first_alike(map(beginning, distinct, shared))
        self._prefix_of = self._prefix_of[self._history_of]

        self._owners, tokens = self._branching() if runs is None else _listed(runs)
        positions = self._starts[:, None] + np.arange(tokens.shape[1])
        places = self._places(np.arange(len(layouts))[:, None], positions)
        kinds = self._kinds(selectors, places)[self._owners]
        roots = self._owners if apart else self._history_of[self._owners]
        steps = np.column_stack([roots, tokens << _KIND_BITS | kinds])
        # Once the paths are sorted, a token that can share a slot shares that of the path before.
        order = np.argsort(steps.astype(">i8").view(f"V{steps[0].nbytes}").ravel(), kind="stable")
        steps, real = steps[order], tokens[order] != ABSENT
        differs = np.column_stack([steps[1:] != steps[:-1], np.ones(len(order) - 1, dtype=bool)])
        new = real & (np.arange(1, steps.shape[1]) >= np.append(0, differs.argmax(1))[:, None])
        path, depth = np.nonzero(new)
        slots = np.zeros(new.shape, dtype=np.int64)
        slots[new] = np.arange(cached, cached + len(path))
        np.maximum.accumulate(slots, axis=0, out=slots)

        self._slots, self._lengths = slots[rank := np.argsort(order)], real.sum(1)[rank]
        self._path, self._depth = order[path], depth
        self._owner = self._owners[self._path]
        self.ids = tokens[self._path, depth]
        self.positions = np.zeros(cached + len(path), dtype=np.int64)
        for i in distinct:
            held = np.flatnonzero(histories[i] >= 0)
            self.positions[histories[i][held]] = held
        self.positions[cached:] = self._starts[self._owner] + depth
        # A slot's descendants end where the next path to leave it begins.
        follows = np.where(new, slots, len(self.positions))
        after = np.append(follows[1:], np.full_like(follows[:1], len(self.positions)), axis=0)
        after = np.minimum.accumulate(np.minimum.accumulate(after[::-1])[::-1], axis=1)
        self._last_readers = np.append(np.full(cached, len(self.positions)), after[new] - 1)

    @property
    def new_slots(self) -> Int[np.ndarray, " token"]:
        return np.arange(self.cached, len(self.positions))

    @cached_property
    def paths(self) -> list[Slots]:
        """The slots of each run, after those of its history."""
        each = zip(self._owners, self._slots, self._lengths, strict=True)
        return [np.concatenate([self._histories[i], slots[:length]]) for i, slots, length in each]

    @property
    def reads(self) -> Int[np.ndarray, " answer_prefix"]:
        """The slot that ends each answer prefix of each prompt, if the runs are its branches."""
        ends = [_prefix_ends(prompt.branches, prompt.answer_prefixes) for prompt in self._prompts]
        owners = np.repeat(np.arange(len(ends)), [len(own) for own in ends])
        branch, length = np.concatenate(ends).T
        paths = np.searchsorted(self._owners, owners) + branch
        return self._slots[paths, (self._sizes - self._starts)[owners] + length - 1]

    def attention_mask(
        self, rows: Rows, knockouts: Sequence[Knockout], heads: int, window: int | None = None
    ) -> AttentionMask:
        """What the slots in `rows`, in ascending order, may attend to.

        A sliding `window` leaves a row that many positions, the last of which is its own.
        """
        groups = np.cumsum(np.diff(self._groups[rows - self.cached], prepend=-1) != 0) - 1
        row_index, columns = _by_group(groups)
        owners = self._owner[rows - self.cached]
        row_places = self._places(owners, self.positions[rows])
        telling = dict.fromkeys(s for knockout in knockouts for s in knockout.row_selectors)
        kinds = (groups * len(self._layouts) + self._history_of[owners]) << _KIND_BITS
        _, firsts, kinds = np.unique(
            kinds | self._kinds(telling, row_places), return_index=True, return_inverse=True
        )
        kind_index, kind_columns = _by_group(groups[firsts])
        examples = firsts[kind_index]  # one row stands for all of its kind
        row_slots = rows[row_index]
        keys, key_owners, allowed = self._keys(row_slots, self._history_of[owners[examples]])
        key_positions = self.positions[keys]
        key_places = self._places(key_owners, key_positions)

        def hidden(renormalize: bool) -> HiddenPairs | None:
            return hidden_pairs(
                [knockout for knockout in knockouts if knockout.renormalize == renormalize],
                lambda selector: self._flags(selector)[row_places[examples]],
                lambda selector: self._flags(selector)[key_places],
                heads,
            )

        if window is not None:
            earliest = self.positions[row_slots].min(1, keepdims=True) - window + 1
            allowed &= (key_positions >= earliest)[:, None]
        masked, zeroed = hidden(True), hidden(False)
        allowed = allowed[:, None] if masked is None else allowed[:, None] & ~masked
        # Keys that no row of a group sees are left out of its products.
        seen = allowed.any((1, 2))
        width = -(-max(seen.sum(1).max(), 1) // _KEY_MULTIPLE) * _KEY_MULTIPLE
        order = np.argsort(~seen, axis=1, kind="stable")[:, :width]
        keys = np.take_along_axis(keys, order, 1)
        mask = AttentionMask(
            row_index,
            groups * row_index.shape[1] + columns,
            row_slots,
            kind_columns[kinds][row_index],
            keys,
            self._last_readers[keys],
            np.take_along_axis(allowed, order[:, None, None], 3),
            None if zeroed is None else np.take_along_axis(zeroed, order[:, None, None], 3),
            window,
            self.positions,
        )
        if window is not None and any(
            (self._flags(k.queries) & self._flags(k.hidden_keys))[row_places].any()
            for k in knockouts
        ):  # a row that loses its own key can lose the others to the window
            for i in row_index[~mask.visible_on(torch.device("cpu")).any(3).all(1).numpy()][:1]:
                raise nothing_to_see(self.positions[rows[i]], self._layouts[owners[i]])
        return mask

    def _branching(self) -> tuple[Int[np.ndarray, " path"], Int[np.ndarray, "path token"]]:
        """The layout of each path, and the rest of its prompt followed by its branch."""
        branches = [prompt.branches for prompt in self._prompts]
        owners = np.repeat(np.arange(len(branches)), [len(own) for own in branches])
        endings = list(chain.from_iterable(branches))
        rests = self._sizes - self._starts
        ends = rests[owners] + np.fromiter(map(len, endings), np.int64)
        depth, rest = np.arange(ends.max()), np.full((len(rests), ends.max()), ABSENT)
        pairs = zip(self._prompts, self._starts.tolist(), strict=True)
        rest[depth < rests[:, None]] = np.concatenate([p.ids[start:] for p, start in pairs])
        tokens = rest[owners]
        in_branch = (tokens == ABSENT) & (depth < ends[:, None])
        tokens[in_branch] = np.fromiter(chain.from_iterable(endings), np.int64)
        return owners, tokens

    def _places(self, owners: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._offsets[owners] + np.minimum(positions, self._sizes[owners])

    def _kinds(self, selectors: Iterable[Selector], places: np.ndarray) -> np.ndarray:
        """Numbers of up to `_KIND_BITS`, which are equal where all the selectors agree."""
        kinds = np.zeros_like(places)
        for selector in selectors:
            if kinds.max() >> (_KIND_BITS - 1):
                kinds = np.unique(kinds, return_inverse=True)[1].reshape(places.shape)
            kinds = kinds << 1 | self._flags(selector)[places]
        return kinds

    @cached_property
    def _groups(self) -> Int[np.ndarray, " token"]:
        """Neighbouring queries on one prefix share a group, as long as it has room."""
        firsts = np.flatnonzero(np.diff(self._owner, prepend=-1))
        sizes = np.diff(firsts, append=len(self.ids)).tolist()
        other_prefix = (np.diff(self._prefix_of[self._owner[firsts]]) != 0).tolist()
        tokens = len(self.ids)
        capacity = max(*sizes, tokens // _GROUPS if tokens > _LARGE_TREE else _GROUP_TOKENS)
        groups, filled = [0], sizes[0]
        for size, other in zip(sizes[1:], other_prefix, strict=True):
            overflows = other or filled + size > capacity
            groups.append(groups[-1] + overflows)
            filled = size if overflows else filled + size
        return np.repeat(groups, sizes)

    def _keys(
        self, rows: Int[np.ndarray, "group row"], histories: Int[np.ndarray, "group kind"]
    ) -> tuple[ByKey, ByKey, Bool[np.ndarray, "group kind key"]]:
        """Slots that cover the rows' paths, a layout that has each, and which kinds may see it."""
        alike, groups = np.unique(_first_alike(map(bytes, histories)), return_inverse=True)
        found = [self._cached_keys(histories[group]) for group in alike]
        first, last = rows[:, :1] - self.cached, rows.max(1, keepdims=True) - self.cached
        # A group's new keys are the first row's ancestors, and all the slots up to the last row.
        depth, start = self._depth[first], max(len(slots) for slots, _, _ in found)
        width = -(-(start + (depth + last - first).max() + 1) // _KEY_MULTIPLE) * _KEY_MULTIPLE
        keys, owners = np.zeros((2, len(alike), width), dtype=np.int64)
        allowed = np.zeros((len(alike), histories.shape[1], width), dtype=bool)
        for i, (slots, holders, held) in enumerate(found):
            keys[i, : len(slots)], owners[i, : len(slots)] = slots, holders
            allowed[i, :, : len(slots)] = held
        keys, owners, allowed = keys[groups], owners[groups], allowed[groups]
        steps = np.arange(width - start)
        ancestors = self._slots[self._path[first], np.minimum(steps, depth)] - self.cached
        new = ancestors + np.maximum(steps - depth, 0)
        allowed[..., start:], new = (new <= last)[:, None], np.minimum(new, last)
        keys[:, start:], owners[:, start:] = new + self.cached, self._owner[new]
        return keys, owners, allowed

    def _cached_keys(
        self, layouts: Int[np.ndarray, " kind"]
    ) -> tuple[Slots, Int[np.ndarray, " key"], Bool[np.ndarray, "kind key"]]:
        """The slots in these layouts' histories, one layout for each, and all that hold it."""
        table = padded([self._histories[i] for i in layouts], ABSENT)
        slots, first = np.unique(table, return_index=True)
        holders, positions = np.divmod(first[slots >= 0], max(table.shape[1], 1))
        return slots[slots >= 0], layouts[holders], table[:, positions] == slots[slots >= 0]


def _listed(
    runs: Sequence[Sequence[TokenRun]],
) -> tuple[Int[np.ndarray, " path"], Int[np.ndarray, "path token"]]:
    owners = np.repeat(np.arange(len(runs)), [len(own) for own in runs])
    return owners, padded(list(chain.from_iterable(runs)), ABSENT)


def _first_alike(values: Iterable[Hashable]) -> Int[np.ndarray, " value"]:
    """For each value, the index of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(value, i) for i, value in enumerate(values)])


def _by_group(
    groups: Int[np.ndarray, " item"],
) -> tuple[Int[np.ndarray, "group member"], Int[np.ndarray, " item"]]:
    """Each group's items, padded with its last, and each item's column. `groups` ascend from 0."""
    sizes = np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    members = starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
    return members, np.arange(len(groups)) - starts[groups]


@lru_cache(maxsize=1024)
def _prefix_ends(
    branches: tuple[Answer, ...], prefixes: tuple[Answer, ...]
) -> Int[np.ndarray, "answer_prefix 2"]:
    """A branch that begins with each prefix, and the prefix's length."""
    found = {b[:end]: (i, end) for i, b in enumerate(branches) for end in range(len(b) + 1)}
    return np.array([found[prefix] for prefix in prefixes])
