"""Keys and values while sampling: a prompt's are held once, and a row's grow as it writes.

Between two changes of its size, a decoding step has static shapes and reads its position from a
tensor, so it can be recorded once and replayed.

Axes: p prompts, g rows of each, n rows, h key heads, r query heads of each, t tokens, d head size.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lever_grpo.policies.language.attention import length_buckets
from lever_grpo.policies.language.packing import Packing

_MIN_GROWTH = 32  # tokens; later the cache grows by a quarter


@dataclass
class _Layer:
    prompt_keys: Tensor  # [p, h, t, d]
    prompt_values: Tensor
    keys: Tensor  # [n, h, t, d]; a ring, once it is as long as the layer's window
    values: Tensor
    window: int | None


class KVCache:
    """The attention layout of the prompts' pass, and then of each step: one token for each row.

    Row i continues prompt i // count.
    """

    def __init__(self, packing: Packing, count: int, limit: int) -> None:
        self.packing, self.count, self.limit = packing, count, limit
        self.rows = list(range(len(packing.prompts) * count))  # those that are still computed
        self.capacity = self.length = 0  # tokens of each row: room for them, and written
        self._length = packing.tokens.new_zeros(())  # the same, for a recorded step to read
        self._starts = packing.tokens.new_tensor(packing.next_positions).repeat_interleave(count)
        lengths = list(map(len, packing.prompts))
        self._buckets = [
            _Bucket({i: packing.prompts[i] for i in sorted(prompts)}, count, self._length)
            for prompts in length_buckets(lengths, share=0.5, slack=256)
        ]
        self._locate_rows()

    def advance(self, rows: list[int]) -> bool:
        """Make room for one more token in these rows, and drop all others.

        Return whether any tensor has been replaced, so that a recorded step no longer holds.
        """
        has_shrunk, is_full = len(rows) < len(self.rows), self.length == self.capacity
        if has_shrunk:
            self._starts = self._starts[_places(rows, self.rows)]
            self._buckets = [bucket for bucket in self._buckets if bucket.keep(set(rows))]
            self.rows = rows
            self._locate_rows()
        if is_full:
            self.reserve(self.capacity + max(self.capacity // 4, _MIN_GROWTH))
        self.length += 1
        self._length += 1
        return has_shrunk or is_full

    def save(self, written: Mapping[int, list[int]]) -> None:
        """Hand the keys and values of these rows' tokens to the prefix cache."""
        prefixes = self.packing.prefixes
        assert prefixes is not None
        for bucket in self._buckets:
            # A ring that has wrapped lacks the first keys, so the next turn computes them again.
            if any(self.length > (x.window or self.length) for x in bucket.layers.values()):
                continue
            places, steps = list[int](), list[int]()
            for place, row in enumerate(bucket.rows):
                tokens = written.get(row, [])[: self.length]  # the newest has not been run
                prefixes.add(self.packing.prompts[row // self.count][-1], tokens)
                places += [place] * len(tokens)
                steps += range(len(tokens))
            at = self._length.new_tensor(places), slice(None), self._length.new_tensor(steps)
            for index, layer in bucket.layers.items():
                prefixes.append(index, layer.keys[at], layer.values[at])

    def reserve(self, tokens: int) -> None:
        """Grow to this many tokens for each row, a layer at a time so that little is held twice."""
        self.capacity = min(tokens, self.limit)
        for layer in (layer for bucket in self._buckets for layer in bucket.layers.values()):
            missing = min(self.capacity, layer.window or self.capacity) - layer.keys.shape[2]
            if missing:
                layer.keys = F.pad(layer.keys, (0, 0, 0, missing))
                layer.values = F.pad(layer.values, (0, 0, 0, missing))

    def begin_step(self) -> Tensor:
        """Forget the last step's masks, and return the positions of this step's tokens, [1, n]."""
        for bucket in self._buckets:
            bucket.masks.clear()
        return (self._starts + self._length - 1)[None]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Store one layer's keys and values, and attend. All tensors are [tokens, heads, dim]."""
        if not self.length:
            if prefixes := self.packing.prefixes:
                prefixes.append(layer, key.to(value.dtype), value)
                key, value = prefixes.states(layer)
            for bucket in self._buckets:
                bucket.store_prompts(layer, key.to(value.dtype), value, window)
            return self.packing.attend(layer, query, key, value, scale, window)
        query, key = query.to(value.dtype), key.to(value.dtype)
        with torch.autocast(value.device.type, enabled=False):  # it would round the scores
            attend = _Bucket.attend
            if not (self.packing.tuning.is_gpu or window) and value.dtype == torch.float32:
                attend = partial(_Bucket.attend_on_cpu, length=self.length)
            if len(self._buckets) == 1:
                return attend(self._buckets[0], layer, query, key, value, scale)
            output = torch.empty_like(query)
            for bucket, rows in zip(self._buckets, self._rows_of_buckets, strict=True):
                output[rows] = attend(bucket, layer, query[rows], key[rows], value[rows], scale)
            return output

    def _locate_rows(self) -> None:
        places = (_places(bucket.rows, self.rows) for bucket in self._buckets)
        self._rows_of_buckets = list(map(self._starts.new_tensor, places))


class _Bucket:
    """The cache of some prompts of similar length, and of their rows."""

    def __init__(self, prompts: dict[int, list[int]], count: int, length: Tensor) -> None:
        longest = max(map(len, prompts.values()))
        self.count, self.length = count, length
        self.prompts = list(prompts)
        self.rows = [prompt * count + i for prompt in prompts for i in range(count)]
        self.prompt_lengths = length.new_tensor([*map(len, prompts.values())])
        self.indices = length.new_tensor([(x + [0] * longest)[:longest] for x in prompts.values()])
        is_padding = torch.arange(longest, device=length.device) >= self.prompt_lengths[:, None]
        self.prompt_mask = torch.where(is_padding, -torch.inf, 0.0)[:, None, None]  # [p, 1, 1, t]
        self.layers: dict[int, _Layer] = {}
        self.masks: dict[int | None, tuple[Tensor, Tensor]] = {}  # this step's, by window
        self.width = count  # g: the most rows that a prompt has left
        self.cells: Tensor | None = None  # each row's place in [p x g]; None if that grid is full

    def store_prompts(self, layer: int, key: Tensor, value: Tensor, window: int | None) -> None:
        """Keep the prompts' keys and values, given those of the packed row."""
        keys, values = (x[self.indices].transpose(1, 2).contiguous() for x in (key, value))
        empty = [x.new_zeros(len(self.rows), x.shape[1], 0, x.shape[3]) for x in (keys, values)]
        self.layers[layer] = _Layer(keys, values, empty[0], empty[1], window)

    def keep(self, alive: set[int]) -> bool:
        """Free all rows but these, and the prompts that have none left. Say whether any is left."""
        rows = [row for row in self.rows if row in alive]
        if len(rows) in (0, len(self.rows)):
            return bool(rows)
        counts = Counter(row // self.count for row in rows)
        kept_rows = self.length.new_tensor(_places(rows, self.rows))
        kept_prompts = self.length.new_tensor(_places([*counts], self.prompts))
        for layer in self.layers.values():
            layer.keys, layer.values = layer.keys[kept_rows], layer.values[kept_rows]
            if len(counts) < len(self.prompts):
                layer.prompt_keys = layer.prompt_keys[kept_prompts]
                layer.prompt_values = layer.prompt_values[kept_prompts]
        self.rows, self.prompts, self.width = rows, [*counts], max(counts.values())
        self.prompt_lengths = self.prompt_lengths[kept_prompts]
        self.prompt_mask = self.prompt_mask[kept_prompts]
        cells = [p * self.width + i for p, left in enumerate(counts.values()) for i in range(left)]
        self.cells = self.length.new_tensor(cells) if len(rows) < len(counts) * self.width else None
        return True

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Append each row's key and value, and attend over its prompt and its own past."""
        layer = self.layers[index]
        if layer.window not in self.masks:
            self.masks[layer.window] = self._slot_and_mask(layer)
        slot, mask = self.masks[layer.window]
        layer.keys.index_copy_(2, slot, key[:, :, None])
        layer.values.index_copy_(2, slot, value[:, :, None])
        query = query.unflatten(1, (key.shape[1], -1))  # [n, h, r, d]
        on_prompt = self._by_row(_scores(self._by_prompt(query), layer.prompt_keys))
        scores = torch.cat([on_prompt, _scores(query, layer.keys)], dim=-1)
        weights = torch.add(mask, scores, alpha=scale).softmax(-1).to(value.dtype)
        to_prompt, to_own = weights.tensor_split([on_prompt.shape[-1]], dim=-1)
        from_prompt = self._by_row(self._by_prompt(to_prompt) @ layer.prompt_values)
        return (from_prompt + to_own @ layer.values).flatten(1, 2)

    def attend_on_cpu(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, length: int
    ) -> Tensor:
        """Do as `attend` does, in half the operations, for a layer that has no window.

        Flash attention runs over the prompt and over the row's `length` tokens apart, and the two
        results are weighted by their log-sum-exps. SDPA does not return those, and its kernel does.
        """
        layer, flash = self.layers[index], torch._scaled_dot_product_flash_attention_for_cpu
        keys, values = layer.keys.narrow(2, 0, length), layer.values.narrow(2, 0, length)
        keys[:, :, -1], values[:, :, -1] = key, value
        query = query.unflatten(1, (key.shape[1], -1))  # [n, h, r, d]
        own, own_log_sum = flash(query, keys, values, scale=scale)
        prompt, prompt_log_sum = flash(
            self._by_prompt(query),
            layer.prompt_keys,
            layer.prompt_values,
            attn_mask=self.prompt_mask,
            scale=scale,
        )
        prompt_share = (self._by_row(prompt_log_sum) - own_log_sum).sigmoid_()  # [n, h, r]
        return own.lerp_(self._by_row(prompt), prompt_share[..., None]).flatten(1, 2)

    def _slot_and_mask(self, layer: _Layer) -> tuple[Tensor, Tensor]:
        """Return where this step's key goes, [1], and the additive mask, [n, 1, 1, t]."""
        longest, capacity = layer.prompt_keys.shape[2], layer.keys.shape[2]
        index = torch.arange(max(longest, capacity), device=self.length.device)
        to_end = self.prompt_lengths[:, None] - index[:longest]  # [p, t]: 1 at a prompt's last
        in_prompt = to_end > 0
        if layer.window:
            in_prompt &= to_end + self.length <= layer.window
        in_prompt = self._by_row(in_prompt[:, None, None].expand(-1, 1, self.width, -1))
        is_written = (index[:capacity] < self.length).expand(len(in_prompt), 1, 1, -1)
        mask = torch.where(torch.cat([in_prompt, is_written], dim=-1), 0.0, -torch.inf)
        return (self.length[None] - 1) % capacity, mask

    def _by_prompt(self, values: Tensor) -> Tensor:
        """Regroup [n, h, r, x] as [p, h, g x r, x], so that a prompt's keys are read just once."""
        if self.cells is not None:
            grid = values.new_zeros(len(self.prompts) * self.width, *values.shape[1:])
            values = grid.index_copy_(0, self.cells, values)
        return values.unflatten(0, (-1, self.width)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, values: Tensor) -> Tensor:
        """Regroup [p, h, g x r, x] as [n, h, r, x]."""
        values = values.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
        return values if self.cells is None else values.index_select(0, self.cells)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Return queries @ keys.mT in float32. Half precision can't hold the scores of large keys."""
    if queries.is_cuda and queries.dtype != torch.float32:
        flat = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return flat.unflatten(0, keys.shape[:2])
    return queries.float() @ keys.float().mT


def _places(members: list[int], among: list[int]) -> list[int]:
    """Return where each member stands in a list."""
    place_of = {member: place for place, member in enumerate(among)}
    return [place_of[member] for member in members]
