"""Decode attention over a paged KV cache, in Triton. Importing this module needs Triton.

As in flash decoding, each row's keys are cut into splits that run side by side, so that one long
row does not hold up the step, and a second kernel combines the splits by their log-sum-exps.
Lengths are read on the device alone, so one CUDA graph serves all lengths.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from xdapo.model.backbone import UnsupportedModelError
from xdapo.model.paged_attention import BlockTable

MAX_HEAD_SIZE = 256

_HEAD_BLOCK = 16  # query heads of one program: the least that tl.dot takes
_MIN_SPLIT = 256  # tokens; below that, a split's partial result costs too much beside its keys
_MIN_SPLITS, _MAX_SPLITS = 4, 64
_PROGRAMS = 8192  # enough to keep a large GPU busy when most splits are empty
_NO_WINDOW = 2**30


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: BlockTable, scale: float, window: int | None
) -> Tensor:
    """A `DecodeAttention` that reads the keys and values where they are."""
    rows, heads, size = query.shape
    key_heads = keys.shape[2]
    if size > MAX_HEAD_SIZE:
        raise UnsupportedModelError(
            f"the paged attention kernel takes heads of up to {MAX_HEAD_SIZE} values, not {size}"
        )
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError("the paged attention kernel needs a contiguous cache")
    query, pages, lengths = (x.contiguous() for x in (query, table.pages, table.lengths))
    head_blocks = key_heads * triton.cdiv(heads // key_heads, _HEAD_BLOCK)
    splits = min(max(_PROGRAMS // (rows * head_blocks), _MIN_SPLITS), _MAX_SPLITS)
    most_filled = triton.cdiv(pages.shape[1] * table.page_size, _MIN_SPLIT)
    splits = min(splits, most_filled)
    partials = query.new_empty((rows, heads, splits, size), dtype=torch.float32)
    log_sums = query.new_empty((rows, heads, splits), dtype=torch.float32)
    output = torch.empty_like(query)
    attend, combine = launch_settings(heads, key_heads, size, table.page_size, query.dtype)
    # The interpreter's bf16 arithmetic is wrong.
    upcast = bool(triton.knobs.runtime.interpret)
    with torch.cuda.device_of(query):
        attend_splits[rows, head_blocks, splits](
            *(query, keys, values, pages, lengths, partials, log_sums),
            scale=scale * math.log2(math.e),
            window=window or _NO_WINDOW,
            row_pages=pages.shape[1],
            splits=splits,
            UPCAST=upcast,
            **attend,
        )
        combine_splits[rows, heads](
            partials, log_sums, lengths, output, window or _NO_WINDOW, splits, **combine
        )
    return output


def launch_settings(
    heads: int, key_heads: int, head_size: int, page_size: int, dtype: torch.dtype
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the compile-time arguments of `attend_splits` and of `combine_splits`."""
    size_block = max(triton.next_power_of_2(head_size), 16)
    common = {"HEADS": heads, "SIZE": head_size, "SIZE_BLOCK": size_block, "MIN_SPLIT": _MIN_SPLIT}
    # Products in fp32 use no tensor cores, and hold their operands in registers.
    is_fp32 = dtype == torch.float32
    attend = {
        "KEY_HEADS": key_heads,
        "PAGE_SIZE": page_size,
        "HEAD_BLOCK": _HEAD_BLOCK,
        "TOKEN_BLOCK": 16 if is_fp32 else 64 if size_block <= 128 else 32,
        "num_warps": 8 if is_fp32 else 4,
        "num_stages": 3,
    }
    combine = {"MAX_SPLITS": _MAX_SPLITS, "SPLIT_BLOCK": 16, "num_warps": 4}
    return common | attend, common | combine


@triton.jit
def _split_size(seen, splits, MIN_SPLIT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the tokens per split of a row that sees `seen` tokens: a multiple of MIN_SPLIT."""
    return tl.cdiv(seen, splits * MIN_SPLIT) * MIN_SPLIT


# These integers change from step to step, and a specialization on them would compile again.
@triton.jit(do_not_specialize=["window", "row_pages", "splits"])
def attend_splits(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    pages,
    lengths,
    partials,
    log_sums,
    scale,
    window,
    row_pages,
    splits,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    UPCAST: tl.constexpr,
):
    """Attends from some query heads of one key head to one split of a row. Logs are in base 2."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    length = tl.load(lengths + row).to(tl.int32)
    seen = tl.minimum(length, window)
    split_size = _split_size(seen, splits, MIN_SPLIT)
    start = length - seen + split * split_size
    if start >= length:
        return
    end = tl.minimum(start + split_size, length)

    key_head = tl.program_id(1) % KEY_HEADS
    in_group = tl.program_id(1) // KEY_HEADS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    heads = row * HEADS + key_head * GROUP + in_group
    columns = tl.arange(0, SIZE_BLOCK)[None, :]
    is_real = (in_group < GROUP)[:, None] & (columns < SIZE)
    q = tl.load(query + heads[:, None] * SIZE + columns, is_real, other=0.0)
    if UPCAST:
        q = q.to(tl.float32)

    largest = tl.full([HEAD_BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([HEAD_BLOCK], tl.float32)
    output = tl.zeros([HEAD_BLOCK, SIZE_BLOCK], tl.float32)
    for first in range(start, end, TOKEN_BLOCK):
        positions = first + tl.arange(0, TOKEN_BLOCK)
        is_seen = positions < end
        page = tl.load(pages + row * row_pages + positions // PAGE_SIZE, is_seen, other=0)
        slots = page.to(tl.int64) * PAGE_SIZE + positions % PAGE_SIZE
        offsets = (slots[:, None] * KEY_HEADS + key_head) * SIZE + columns
        is_written = is_seen[:, None] & (columns < SIZE)  # the rest may be NaN
        k = tl.load(keys + offsets, is_written, other=0.0)
        v = tl.load(values + offsets, is_written, other=0.0)
        if UPCAST:
            k, v = k.to(tl.float32), v.to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        decay = tl.exp2(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype), v, output * decay[:, None], input_precision="ieee")
        largest = new_largest

    partial_rows = heads * splits + split
    tl.store(partials + partial_rows[:, None] * SIZE + columns, output / total[:, None], is_real)
    tl.store(log_sums + partial_rows, largest + tl.log2(total), in_group < GROUP)


@triton.jit(do_not_specialize=["window", "splits"])
def combine_splits(  # type: ignore[no-untyped-def]
    partials,
    log_sums,
    lengths,
    output,
    window,
    splits,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
):
    """Averages the splits of one head of one row, each by its part of the softmax's sum."""
    row = tl.program_id(0).to(tl.int64)
    head = row * HEADS + tl.program_id(1)
    seen = tl.minimum(tl.load(lengths + row).to(tl.int32), window)
    used = tl.cdiv(seen, _split_size(seen, splits, MIN_SPLIT))  # the others wrote nothing
    every = tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_sums + head * splits + every, every < used, other=-float("inf"))
    largest = tl.max(logs)
    total = tl.sum(tl.exp2(logs - largest))

    columns = tl.arange(0, SIZE_BLOCK)
    sums = tl.zeros([SPLIT_BLOCK, SIZE_BLOCK], tl.float32)
    for first in range(0, used, SPLIT_BLOCK):
        block = first + tl.arange(0, SPLIT_BLOCK)
        partial_rows = head * splits + block
        weights = tl.exp2(
            tl.load(log_sums + partial_rows, block < used, other=-float("inf")) - largest
        )
        is_written = (block < used)[:, None] & (columns < SIZE)[None, :]
        parts = tl.load(
            partials + partial_rows[:, None] * SIZE + columns[None, :], is_written, other=0.0
        )
        sums += weights[:, None] * parts
    tl.store(output + head * SIZE + columns, tl.sum(sums, 0) / total, columns < SIZE)
