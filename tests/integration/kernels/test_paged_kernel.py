"""Both forms of paged decode attention against attention written out row by row."""

from importlib import import_module

import pytest
import torch
from cubin import Variant, compile_variants

from xdapo.kernels.catalog import paged_attention_inputs
from xdapo.model import paged_attention as plain
from xdapo.model.backbone import UnsupportedModelError
from xdapo.model.paged_attention import PAGE_SIZE, BlockTable

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


@pytest.fixture
def kernels():
    return import_module("xdapo.kernels.cuda.paged_attention")


@pytest.fixture(params=["plain", pytest.param("triton", marks=pytest.mark.kernels)])
def attend(request):
    module = plain if request.param == "plain" else request.getfixturevalue("kernels")
    return module.paged_attention


def inputs(heads=4, key_heads=2, size=16, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(0)
    return paged_attention_inputs(heads, key_heads, size, dtype, DEVICE, generator, **options)


def reference(query, keys, values, table, scale, window):
    outputs = []
    for q, pages, length in zip(query.double(), table.pages, table.lengths.tolist(), strict=True):
        k, v = (
            torch.cat([cache[page] for page in pages])[:length][-(window or length) :]
            .double()
            .repeat_interleave(len(q) // cache.shape[2], dim=1)
            for cache in (keys, values)
        )
        weights = (scale * torch.einsum("hd,thd->ht", q, k)).softmax(-1)
        outputs.append(torch.einsum("ht,thd->hd", weights, v))
    return torch.stack(outputs)


def check(attend, arguments, window=None):
    result, dtype = attend(*arguments, window), arguments[0].dtype
    assert result.dtype == dtype
    expected = reference(*arguments, window)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=TOLERANCE[dtype])


def test_the_example_is_ragged_shares_pages_and_has_nan_in_unused_slots():
    _, keys, values, table, _ = inputs(lengths=(3, 16, 40))
    assert len(set(table.pages[:, 0].tolist())) == 1
    for cache in (keys, values):
        assert cache[0].isnan().all() and cache[..., 0, 0].isfinite().sum() == 40


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("heads", "key_heads", "size"), [(4, 2, 8), (7, 1, 128), (2, 2, 80), (36, 2, 16), (2, 1, 256)]
)
def test_it_is_attention_to_each_rows_own_tokens(attend, heads, key_heads, size, dtype):
    check(attend, inputs(heads, key_heads, size, dtype, lengths=(1, 17, 256, 64, 300)))


@pytest.mark.parametrize("window", [1, 16, 37, 300, 1000])
def test_a_row_sees_only_its_window(attend, window):
    check(attend, inputs(2, 1), window)


def test_a_long_row_beside_a_short_one_is_right(attend):
    check(attend, inputs(2, 1, lengths=(4500, 2)))  # more splits than are combined at once


def test_scores_far_from_zero_do_not_overflow(attend):
    query, keys, values, table, scale = inputs(2, 1, lengths=(5, 600))
    result = attend(query, keys, values, table, 100 * scale, None)
    expected = reference(query, keys, values, table, 100 * scale, None)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-3)


def test_a_strided_query_and_a_table_with_stale_pages_are_read_rightly(attend):
    query, keys, values, table, scale = inputs(lengths=(20, 3, 40))
    strided = query.transpose(0, 1).contiguous().transpose(0, 1)
    pages = torch.cat([table.pages, table.pages.flip(0)], 1)
    check(attend, (strided, keys, values, BlockTable(pages, table.lengths, PAGE_SIZE), scale))


def test_the_plain_form_gathers_about_the_tokens_that_are_there(monkeypatch):
    monkeypatch.setattr(plain, "_BUCKET_TOKENS", 500)
    lengths = (2000, 900, *range(1, 120, 3))
    arguments = inputs(lengths=lengths)
    check(plain.paged_attention, arguments)
    buckets = arguments[3].buckets(None, torch.float32)
    assert sum(len(bucket.slots) for bucket in buckets) < 1.2 * sum(lengths)
    assert all(len(bucket.slots) <= 500 or len(bucket.rows) == 1 for bucket in buckets)


@pytest.mark.kernels
def test_splits_grow_once_a_row_has_used_them_all(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "_PROGRAMS", 1)  # as with many rows
    check(kernels.paged_attention, inputs(2, 1, lengths=(1024, 1025, 2100)))


@pytest.mark.kernels
def test_pages_beyond_two_billion_values_are_reached(kernels, tmp_path):
    query, keys, values, table, scale = inputs(2, 1, dtype=torch.bfloat16, lengths=(5, 40))
    first = 2**31 // keys[0].numel()
    shape = (first + 2 * len(keys), *keys.shape[1:])
    if DEVICE.type == "cuda":
        pool = keys.new_empty(shape)
    else:  # a sparse file, which takes no memory
        count = torch.Size(shape).numel()
        pool = torch.from_file(str(tmp_path / "pool"), True, count, dtype=keys.dtype).view(shape)
    pool[first:] = torch.cat([keys, values])
    far = BlockTable(table.pages + first, table.lengths, PAGE_SIZE)
    result = kernels.paged_attention(query, pool[: -len(keys)], pool[len(keys) :], far, scale, None)
    assert result.equal(kernels.paged_attention(query, keys, values, table, scale, None))


@pytest.mark.kernels
def test_too_large_a_head_is_refused(kernels):
    with pytest.raises(UnsupportedModelError, match="up to 256 values, not 320"):
        kernels.paged_attention(*inputs(size=320, lengths=(3,)), None)


def variants(kernels, heads, key_heads, size, dtype):
    data = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    types = {
        **dict.fromkeys(["query", "keys", "values", "output"], data),
        **dict.fromkeys(["partials", "log_sums"], "*fp32"),
        **dict.fromkeys(["window", "row_pages", "splits"], "i32"),
        **{"pages": "*i32", "lengths": "*i64", "scale": "fp32"},
    }
    attend, combine = kernels.launch_settings(heads, key_heads, size, PAGE_SIZE, dtype)
    for kernel, constexprs in [
        (kernels.attend_splits, attend | {"UPCAST": False}),
        (kernels.combine_splits, combine),
    ]:
        options = {name: constexprs.pop(name) for name in list(constexprs) if name.islower()}
        yield Variant(kernel, types, constexprs, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_kernels_compile_for_each_architecture_without_spills(kernels, dtype):
    shapes = [(4, 2, 8), (9, 3, 64), (32, 32, 96), (12, 2, 128), (32, 4, 128), (8, 4, 256)]
    usages = compile_variants(*(v for shape in shapes for v in variants(kernels, *shape, dtype)))
    assert len(usages) == len(shapes) * 2 * 3
    assert [usage for usage in usages if usage.spills or not usage.fits] == []
