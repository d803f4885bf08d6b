"""The attention of a decoding step in PyTorch: each row's one new token, over the row's pages.

Axes: n rows, p pages of each, s slots of a page, h key heads, r query heads of each, d head size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.engine.local.kv_cache import KVCache, Slots


class PagedAttention:
    """Gathers each row's pages, and attends to them. It serves any device and precision.

    `tables` is [n, p], with each row's pages, and `lengths` is [n, 1], with the tokens in them.
    """

    def __init__(
        self, cache: KVCache, windows: Sequence[int | None], tables: Tensor, lengths: Tensor
    ) -> None:
        self.cache = cache
        self.windows = windows
        self.tables = tables
        size = cache.page_size
        self.slots = Slots(tables.gather(1, lengths // size)[:, 0], lengths[:, 0] % size)
        ages = lengths - torch.arange(tables.shape[1] * size, device=tables.device)  # [n, p x s]
        self.masks = {}  # by window: [n, 1, 1, p x s]
        for window in set(windows):
            is_seen = (ages >= 0) & (ages < (window or torch.inf))
            self.masks[window] = torch.where(is_seen, 0.0, -torch.inf)[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store the new keys and values, and attend. All tensors are [n, heads, d]."""
        self.cache.write(layer, self.slots, key, value)
        grouped = query.to(value.dtype).unflatten(1, (key.shape[1], -1))  # [n, h, r, d]
        mask = self.masks[self.windows[layer]]
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        return self._attend(grouped, keys, values, mask, scale).flatten(1, 2)

    def _attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        """Return [n, h, r, d], given a layer's whole cache."""
        gathered = (tensor.index_select(0, self.tables.flatten()) for tensor in (keys, values))
        keys, values = (x.view(len(query), -1, *x.shape[2:]).transpose(1, 2) for x in gathered)
        return F.scaled_dot_product_attention(
            query, keys, values, mask.to(query.dtype), scale=scale
        )


class InPlaceAttention(PagedAttention):
    """The same for float32 on a CPU, which would spend as long on gathering as on attending.

    `embedding_bag` adds up weighted rows of a table where they lie. A page's scores are such a sum
    of its transposed keys, weighted by the query, and the result is one of the values.
    """

    _indices: tuple[object, Tensor, Tensor] | None = None  # with the shapes that they are for

    def _attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        key_rows, value_rows = self._rows_to_add(query.shape)
        for_each_page = query[..., None, :].expand(-1, -1, -1, self.tables.shape[1], -1)
        key_table = keys.permute(0, 2, 3, 1).flatten(0, 2)  # [pages x h x d, s]
        scores = _weighted_sums(key_table, key_rows, for_each_page).view(*query.shape[:3], -1)
        weights = torch.add(mask, scores, alpha=scale).softmax(-1)
        return _weighted_sums(values.flatten(0, 2), value_rows, weights).view(*query.shape[:3], -1)

    def _rows_to_add(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Return the keys' rows, [n x h x r x p, d], and the values', [n x h x r, p x s]."""
        if self._indices is None or self._indices[0] != shape:
            _, heads, group, dim = shape
            size = self.cache.page_size
            pages = self.tables.int()[:, None, None, :, None].expand(-1, -1, group, -1, -1)
            head = torch.arange(heads).int()[:, None, None, None]
            key_rows = (pages * heads + head) * dim + torch.arange(dim).int()
            value_rows = (pages * size + torch.arange(size).int()) * heads + head
            self._indices = shape, key_rows.flatten(0, 3), value_rows.flatten(3).flatten(0, 2)
        return self._indices[1:]


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return a weighted sum of the table's rows for each row of `rows`, which is [sums, terms]."""
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights.reshape(rows.shape))
