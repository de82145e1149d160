"""The checksum follows a tensor's logical content: all of it, and nothing else."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xdapo.model import checksum as module
from xdapo.model.checksum import checksum

DTYPES = [torch.bool, torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]
BLOCK = module._BLOCK_BYTES
CHUNK = module._CPU_CHUNK_BLOCKS * BLOCK

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_bytes(count, below=256):
    return torch.randint(below, (count,), dtype=torch.uint8)


def random(dtype, *shape):
    count = torch.Size(shape).numel() * dtype.itemsize
    return random_bytes(count, 2 if dtype is torch.bool else 256).view(dtype).view(shape)


def all_differ(tensors):
    checksums = [checksum(tensor) for tensor in tensors]
    return len(set(checksums)) == len(checksums) > 1


@every_dtype
@pytest.mark.parametrize("size", [16, 300])
def test_a_transposed_permuted_or_stale_tensor_differs(dtype, size):
    tensor, order = random(dtype, size, size), torch.randperm(size)
    shuffled = tensor.flatten()[torch.randperm(size * size)].view(size, size)
    half_stale = torch.cat([tensor[: size // 2], random(dtype, size // 2, size)])
    assert all_differ([tensor, tensor.T, tensor[order], tensor[:, order], shuffled, half_stale])


@pytest.mark.parametrize("width", [1, 2, 4, 8, 64, BLOCK, CHUNK])
def test_a_swap_at_any_distance_differs(width):
    data = random_bytes(2 * CHUNK)
    data[0] = 0

    def swapped(distance):
        copy = data.clone()
        copy[:width], copy[distance:][:width] = data[distance:][:width], data[:width]
        return copy

    distances = [width << n for n in range(20) if width << n <= CHUNK]
    data[distances] = 1  # so that no swap is of equal bytes
    assert all_differ([data, *map(swapped, distances)])


def test_every_flipped_bit_differs_at_the_edges_of_blocks_and_chunks():
    data = random_bytes(CHUNK + 3)

    def flipped(index, bit):
        copy = data.clone()
        copy[index] ^= 1 << bit
        return copy

    indices = [*range(8), BLOCK - 1, BLOCK, CHUNK - 1, CHUNK, CHUNK + 2]
    assert all_differ([data, *itertools.starmap(flipped, itertools.product(indices, range(8)))])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_every_choice_of_signs_differs(dtype):
    """A sum of 64-bit words would miss the top bit of any two of them."""
    signs = torch.tensor(list(itertools.product([1, -1], repeat=9)), dtype=dtype)
    assert all_differ(signs * torch.randn(9, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_changes_that_cancel_differ(dtype):
    """Among them are +1 -1, and +1 -1 -1 +1, which keys that rise evenly would miss."""
    assert all_differ(torch.tensor(list(itertools.product([2, 3], repeat=9)), dtype=dtype))


def test_the_same_bytes_in_another_shape_or_dtype_differ():
    shapes = [(), (1,), (1, 1), (0,), (0, 3), (3, 0), (6,), (7,), (2, 3), (3, 2)]
    assert all_differ(torch.zeros(shape, dtype=dtype) for shape in shapes for dtype in DTYPES)


@every_dtype
def test_a_scalar_counts_by_its_value(dtype):
    zero, one = torch.tensor([0, 1]).to(dtype)
    assert checksum(one) == checksum(one.clone()) != checksum(zero)


@every_dtype
def test_strides_offsets_and_chunks_make_no_difference(dtype, monkeypatch):
    base = random(dtype, 3, 281, 263)
    flat = base.flatten()
    views = [base, base.permute(2, 0, 1), base.transpose(1, 2), base[:, 1:, ::2], base[1:]]
    views += [flat[1:], flat[::3], flat[5:6:7], flat[:1].expand(CHUNK // 4), base[:, :0]]
    expected = [checksum(view.clone(memory_format=torch.contiguous_format)) for view in views]
    for blocks in (1, 3, 512):
        monkeypatch.setattr(module, "_CPU_CHUNK_BLOCKS", blocks)
        assert [checksum(view) for view in views] == expected


def test_a_parameter_counts_as_its_data():
    data = torch.randn(5, 3)
    assert checksum(torch.nn.Parameter(data.clone())) == checksum(data)


def test_the_sums_are_those_of_exact_arithmetic():
    """Every device that wraps 64-bit integers then agrees."""
    words, keys = random(torch.int32, 2, BLOCK // 4), module._keys().tolist()
    exact = [sum(w * k for w, k in zip(row, keys, strict=True)) for row in words.tolist()]
    assert [s % 2**64 for s in module._block_sums(words).tolist()] == [s % 2**64 for s in exact]


class Operations(TorchDispatchMode):
    """Records the operations that are not views, and the bytes of each new tensor."""

    def __init__(self):
        super().__init__()
        self.names, self.allocations = [], []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if not function.is_view:
            self.names.append(function.overloadpacket.__name__)
        if not any(returned.alias_info for returned in function._schema.returns):
            self.allocations.append(result.nbytes)
        return result


@pytest.mark.parametrize("shape", [(4096, 2048), (2, 2048, 2048), (2**22, 2)])
def test_a_strided_tensor_is_never_copied_whole(shape):
    tensor = torch.zeros(shape, dtype=torch.int8).transpose(-1, -2)
    with Operations() as seen:
        checksum(tensor)
    assert max(seen.allocations) <= 3 * CHUNK < tensor.nbytes


def test_an_accelerator_sums_a_gib_itself_in_few_launches_and_64_mib():
    values = torch.empty(2**29, dtype=torch.int16, device="meta")
    with Operations() as seen:
        sums = module._block_sums(values)
    assert sums.is_meta
    assert len(seen.names) < 128
    assert sum(seen.allocations) < 65 * 2**20


@pytest.mark.gpu
@every_dtype
def test_a_gpu_agrees_with_the_cpu(dtype):
    tensor = random(dtype, 6001, 6007)
    for view in (lambda t: t, lambda t: t.T, lambda t: t[1:], lambda t: t[0, 0], lambda t: t[:0]):
        assert checksum(view(tensor.cuda())) == checksum(view(tensor))
