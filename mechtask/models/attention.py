"""Attention over a token tree."""

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from mechtask.models.packing import Sight

Queries = Float[Tensor, "row head d_head"]
KeysAndValues = Float[Tensor, "slot 2*kv_head d_head"]


class TreeAttention:
    """A `Sight` as indices and masks on a device, made once for all the layers that share it.

    Query heads that share a key head become more rows of that head, so no key is repeated.
    """

    def __init__(self, sight: Sight, heads: int, kv_heads: int, like: Tensor) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(like.device)

        def folded(mask: Bool[np.ndarray, "group #head row key"]) -> Tensor:
            each = tensor(mask).expand(-1, heads // kv_heads if mask.shape[1] == 1 else -1, -1, -1)
            return rearrange(each, "g (kv share) r k -> g kv (share r) k", share=heads // kv_heads)

        (groups, rows), head = sight.rows.shape, np.arange(heads)
        self._query_shape = groups, kv_heads, heads // kv_heads * rows
        self._queries = tensor((sight.rows[:, None] * heads + head[:, None]).ravel())
        kv_head = np.arange(2 * kv_heads).reshape(2, 1, kv_heads, 1)
        self._keys_and_values = tensor(sight.keys[:, None] * 2 * kv_heads + kv_head)
        places = np.arange(groups * heads * rows).reshape(groups, heads, rows)
        self._results = tensor(places.transpose(0, 2, 1)[sight.real].ravel())
        visible = folded(sight.visible)
        self._bias = like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
        self._zeroed = None if sight.zeroed is None else folded(sight.zeroed)

    def __call__(
        self, queries: Queries, store: KeysAndValues, scale: float
    ) -> Float[Tensor, "row head*d_head"]:
        rows, _, d_head = queries.shape
        q = queries.reshape(-1, d_head).index_select(0, self._queries).view(*self._query_shape, -1)
        k, v = F.embedding(self._keys_and_values, store.view(-1, d_head))
        if self._zeroed is None:
            mixed = F.scaled_dot_product_attention(q, k, v, self._bias, scale=scale)
        else:
            pattern = (q @ k.mT * scale + self._bias).softmax(-1)
            mixed = pattern.masked_fill_(self._zeroed, 0) @ v
        return mixed.reshape(-1, d_head).index_select(0, self._results).view(rows, -1)
