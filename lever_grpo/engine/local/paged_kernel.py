"""Attention over pages on a GPU, in Triton. `PagedAttention` is its twin, and the tests' oracle.

Axes: n rows, h heads, d head size. Importing this module imports Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BUSY_PROGRAMS = (
    256  # that keep a large GPU busy. With fewer, a row's pages are split among several
)
_MAX_SPLITS = 16
_LEAST_DOT = 16  # rows and columns that `tl.dot` takes


@torch.library.custom_op("lever_grpo::paged_attention", mutates_args=())
def paged_attention(
    addresses: Tensor,
    tables: Tensor,
    lengths: Tensor,
    page_size: int,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> Tensor:
    """Store each row's key and value after its `lengths` tokens, and attend to those and to it.

    `addresses` is [2], of the layer's cache. `tables` is [n, pages] and `lengths` [n, 1]. The
    other tensors are [n, h, d]. A `window` of 0 is none. The op declares no mutation, since the
    compiler would copy the cache to honour one, and nothing else in a pass reads it.
    """
    query, key, value = (x.to(value.dtype).contiguous() for x in (query, key, value))
    rows, heads, dim = query.shape
    key_heads = key.shape[1]
    if value.shape != key.shape:
        raise ValueError("its keys and values differ in size")
    splits = min(triton.next_power_of_2(triton.cdiv(_BUSY_PROGRAMS, rows * key_heads)), _MAX_SPLITS)
    output = torch.empty_like(query)
    parts = (
        output if splits == 1 else query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    )
    log_sums = query.new_empty(rows, heads, splits, dtype=torch.float32)
    dim_block = max(triton.next_power_of_2(dim), _LEAST_DOT)
    attend[rows, key_heads, splits](
        *(addresses, tables, lengths, query, key, value, parts, log_sums),
        *(tables.stride(0), window, scale),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        GROUP_BLOCK=max(triton.next_power_of_2(heads // key_heads), _LEAST_DOT),
        DIM=dim,
        DIM_BLOCK=dim_block,
        PAGE=page_size,
        SPLITS=splits,
        num_stages=3 if dim_block * value.itemsize <= 256 else 1,  # as shared memory allows
    )
    if splits > 1:
        join[(rows * heads,)](parts, log_sums, output, DIM=dim, DIM_BLOCK=dim_block, SPLITS=splits)
    return output


@paged_attention.register_fake
def _shape_of_output(*arguments: Tensor) -> Tensor:
    query, _, value = arguments[5:8]
    return value.new_empty(query.shape)


@triton.jit
def attend(  # type: ignore[no-untyped-def]
    addresses,
    tables,
    lengths,
    queries,
    new_keys,
    new_values,
    parts,
    log_sums,
    table_stride,
    window,
    scale,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Attend with one row's query heads of one key head, over one split of its pages.

    The softmax is computed online, in float32. The first split starts from the row's new token,
    which it has in registers, so no program reads what another writes.
    """
    row = tl.program_id(0)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    element = new_values.dtype.element_ty
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(element)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(element)), 16)
    table = tables + row * table_stride
    length = tl.load(lengths + row).to(tl.int32)

    members = tl.arange(0, GROUP_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)
    slots = tl.arange(0, PAGE)
    is_dim = dims < DIM
    is_query = (members < GROUP)[:, None] & is_dim[None, :]
    heads = (row * KEY_HEADS + key_head) * GROUP + members
    query = tl.load(queries + heads[:, None] * DIM + dims[None, :], is_query, 0.0)

    own = (row * KEY_HEADS + key_head) * DIM + dims
    new_key = tl.load(new_keys + own, is_dim, 0.0)
    new_value = tl.load(new_values + own, is_dim, 0.0)
    is_first = split == 0
    new_slot = tl.load(table + length // PAGE).to(tl.int64) * PAGE + length % PAGE
    target = (new_slot * KEY_HEADS + key_head) * DIM + dims
    tl.store(keys + target, new_key, is_dim & is_first)
    tl.store(values + target, new_value, is_dim & is_first)

    own_score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    top = tl.where(is_first, own_score, -1e30)
    total = tl.where(is_first, 1.0, tl.zeros([GROUP_BLOCK], tl.float32))
    weighted = total[:, None] * new_value.to(tl.float32)[None, :]

    oldest = tl.where(window > 0, tl.maximum(length + 1 - window, 0), 0)
    end = tl.cdiv(length, PAGE)
    each = tl.cdiv(end - oldest // PAGE, SPLITS)
    start = oldest // PAGE + split * each
    for index in range(start, tl.minimum(start + each, end)):
        page = tl.load(table + index).to(tl.int64)  # a large cache's offsets pass 32 bits
        tokens = index * PAGE + slots
        is_seen = (tokens >= oldest) & (tokens < length)
        offsets = ((page * PAGE + slots[:, None]) * KEY_HEADS + key_head) * DIM + dims[None, :]
        is_read = is_seen[:, None] & is_dim[None, :]
        page_keys = tl.load(keys + offsets, is_read, 0.0)
        scores = tl.dot(query, tl.trans(page_keys), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        decay = tl.exp(top - new_top)
        page_values = tl.load(values + offsets, is_read, 0.0)
        added = tl.dot(weights.to(element), page_values, input_precision="ieee")
        weighted = weighted * decay[:, None] + added
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1e-30)  # a split may have no pages
    cells = heads * SPLITS + split
    tl.store(parts + cells[:, None] * DIM + dims[None, :], weighted / total[:, None], is_query)
    tl.store(log_sums + cells, top + tl.log(total), members < GROUP)


@triton.jit
def join(  # type: ignore[no-untyped-def]
    parts, log_sums, output, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLITS: tl.constexpr
):
    """Average one head's results of all splits, each weighted by its share of the softmax."""
    head = tl.program_id(0)
    cells = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, DIM_BLOCK)
    of_splits = tl.load(log_sums + cells)
    shares = tl.exp(of_splits - tl.max(of_splits, 0))
    results = tl.load(parts + cells[:, None] * DIM + dims[None, :], dims[None, :] < DIM, 0.0)
    joined = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * DIM + dims, joined, dims < DIM)
