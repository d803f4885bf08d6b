"""The tensors behind the pool: every layer's keys and values, by page."""

from typing import NamedTuple

import torch
from torch import Tensor

from lever_grpo.models.tuning import CACHE_GROWTH

_LEAST_GROWTH = 16  # pages


class Slots(NamedTuple):
    """Where some tokens lie in the cache. Both tensors are [tokens]."""

    pages: Tensor
    offsets: Tensor


class KVCache:
    """Keys and values, each [pages, page size, heads, dim].

    The tensors grow with the pages in use, and a layer's are made when it is first written to. They
    start as zeros, since attention multiplies unused slots by 0, and 0 times NaN is NaN. With
    `transposes_keys`, the keys lie in memory as [pages, heads, dim, page size].
    """

    def __init__(
        self, layers: int, page_size: int, device: torch.device, transposes_keys: bool = False
    ) -> None:
        self.page_size = page_size
        self.transposes_keys = transposes_keys
        self.pages = 0
        self.keys: dict[int, Tensor] = {}  # both by layer
        self.values: dict[int, Tensor] = {}
        self.addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device)
        self._has_moved = False

    def reserve(self, pages: int, most: int) -> None:
        """Grow to at least `pages`, a layer at a time, so that little is held twice."""
        if pages <= self.pages:
            return
        self.pages = min(int(CACHE_GROWTH * pages) + _LEAST_GROWTH, most)
        for layer in self.keys:
            keys, values = self.keys[layer], self.values[layer]
            self._allocate(layer, keys, values)
            self.keys[layer][: len(keys)] = keys
            self.values[layer][: len(values)] = values
        if self.addresses.is_cuda:  # the allocator would keep the smaller ones, which nothing fits
            torch.cuda.empty_cache()

    def release(self) -> None:
        """Free the tensors. A GPU's come back at the same size, since growing is slow there."""
        self.keys.clear()
        self.values.clear()
        if not self.addresses.is_cuda:
            self.pages = 0

    def write(self, layer: int, slots: Slots, key: Tensor, value: Tensor) -> None:
        """Store some tokens' keys and values, each [tokens, heads, dim]."""
        if layer not in self.keys:
            self._allocate(layer, key, value)
        self.keys[layer][slots] = key.to(value.dtype)
        self.values[layer][slots] = value

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """Copy each of some pages over another, in all layers."""
        source_pages = self.addresses.new_tensor(sources)
        target_pages = self.addresses.new_tensor(targets)
        for tensor in (*self.keys.values(), *self.values.values()):
            tensor[target_pages] = tensor[source_pages]

    def update_addresses(self) -> None:
        """Note in `addresses` where each layer's keys and values now are.

        The kernel looks them up there, so a CUDA graph outlasts the tensors that it works on.
        """
        if self._has_moved:
            layers = range(len(self.addresses))
            found = [[self.keys[i].data_ptr(), self.values[i].data_ptr()] for i in layers]
            self.addresses.copy_(torch.tensor(found))
            self._has_moved = False

    def _allocate(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Make a layer's tensors, for keys and values that end in these tensors' last two axes."""
        self.values[layer] = value.new_zeros(self.pages, self.page_size, *value.shape[-2:])
        if self.transposes_keys:
            transposed = value.new_zeros(self.pages, *key.shape[-2:], self.page_size)
            self.keys[layer] = transposed.permute(0, 3, 1, 2)
        else:
            self.keys[layer] = value.new_zeros(self.pages, self.page_size, *key.shape[-2:])
        self._has_moved = True
