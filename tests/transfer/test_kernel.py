"""The page kernel, through `Pages`: in Triton's interpreter, compiled, and on a GPU."""

import re
import sys

import numpy as np
import pytest
import torch

import radixkv.transfer
from radixkv.core.slots import slot_size
from radixkv.transfer import segments, staging
from radixkv.transfer.float8 import Float8Codec
from radixkv.transfer.pages import Pages
from radixkv.transfer.workers import Workers
from tests import no_gpu
from tests.no_gpu import Recording, compile_for
from tests.transfer.layouts import BLOCKS, KERNEL_LAYOUTS, make, noise, raw
from tests.transfer.rounding import kv, rounded

triton = pytest.importorskip("triton")
kernel = pytest.importorskip("radixkv.transfer.kernel")

IDS, OTHER_IDS, SLOTS = np.array([[23, 0, 7, 8, 2], [1, 23, 22, 0, 9], [4, 5, 0, 2, 6]])
STALE = 0xA5


class Launches(list):
    """Stands in for the kernel, and keeps what `launch` returns."""

    def __init__(self, launch):
        self.launch = launch

    def __getitem__(self, grid):
        return lambda *args, **options: self.append(self.launch(*args, grid=grid, **options))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def launches(device, monkeypatch, as_if_on_cuda):
    move_tile = kernel.move_tile
    if device == "cpu":
        as_if_on_cuda()
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        move_tile = triton.jit(move_tile.fn)
    launches = Launches(lambda *args, grid, **options: move_tile[grid](*args, **options))
    monkeypatch.setattr(kernel, "move_tile", launches)
    return launches


def attach(tensors):
    return Pages(tensors, Workers(0, "copy"))


def save(pages):
    slot_bytes = slot_size(pages.block_bytes)
    memory = np.full((SLOTS.max() + 2) * slot_bytes, STALE, np.uint8)
    pages.read(IDS, SLOTS * slot_bytes, memory, pages.mark())
    return memory


def load(pages, memory):
    pages.write(OTHER_IDS, SLOTS * slot_size(pages.block_bytes), memory, pages.mark())


def stored(tensors, ids=IDS):
    """What `save` must return, by the format's definition."""
    widest_first = sorted(tensors, key=lambda tensor: -tensor.itemsize)
    blocks = [torch.cat([raw(t[i : i + 1]) for t in widest_first]) for i in ids]
    memory = np.full((SLOTS.max() + 2, slot_size(len(blocks[0]))), STALE, np.uint8)
    memory[SLOTS] = 0
    memory[SLOTS, : len(blocks[0])] = torch.stack(blocks).numpy()
    return memory.ravel()


def check_round_trip(pages, tensors):
    expected = stored(tensors)
    assert np.array_equal(save(pages), expected)
    load(pages, expected)
    assert np.array_equal(stored(tensors, OTHER_IDS), expected)


def after_round_trip(layout, device):
    """All the memory under the pages, gaps and other blocks included."""
    torch.manual_seed(0)
    tensors = make(layout, device)
    check_round_trip(attach(tensors), tensors)
    return [
        torch.empty(0, dtype=torch.uint8, device=device).set_(t.untyped_storage()) for t in tensors
    ]


@pytest.mark.parametrize("layout", [layout for layout in KERNEL_LAYOUTS if layout != "large"])
def test_the_kernel_and_torch_agree_bit_for_bit(device, launches, layout, monkeypatch):
    by_kernel = after_round_trip(layout, device)
    assert len(launches) == 4  # Two to compile, and one for each direction.
    monkeypatch.setattr(segments, "MAX_PIECES", 0)
    by_torch = after_round_trip(layout, device)
    assert len(launches) == 4
    assert all(map(torch.equal, by_kernel, by_torch))


@pytest.mark.parametrize("seed", range(12))
def test_random_strides(device, launches, seed):
    random, tensors = np.random.default_rng(seed), []
    for dtype in random.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64], 2):
        shape = np.array([BLOCKS, *random.choice([1, 2, 3, 4], random.integers(4))])
        steps, order = random.choice([1, 1, 2], len(shape)), random.permutation(len(shape))
        whole = noise(*(shape * steps)[order].tolist(), dtype=dtype).to(device)
        ordered = whole.permute(np.argsort(order).tolist())
        tensors.append(ordered[tuple(slice(step - 1, None, step) for step in steps.tolist())])
    check_round_trip(attach(tensors), tensors)
    assert len(launches) == 4


@pytest.fixture
def float8_kernel(device, launches, monkeypatch):
    if device == "cpu":
        no_gpu.interpret_triton(monkeypatch)
    return no_gpu.float8_kernel


@pytest.mark.usefixtures("float8_kernel")
def test_float8_goes_through_the_kernel_in_batches(device, launches, monkeypatch, caplog):
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1500)  # Two blocks, in both of their forms.
    tensors = [kv(BLOCKS, 2, 64).to(device), kv(BLOCKS, 7, dtype=torch.float32).to(device)]
    expected = [rounded(each[IDS]) for each in tensors]
    pages = Pages(tensors, Workers(0, "copy"), as_float8=True)
    memory = save(pages)
    assert not memory.reshape(-1, slot_size(pages.block_bytes))[SLOTS, pages.block_bytes :].any()
    load(pages, memory)
    assert all(map(torch.equal, (each[OTHER_IDS] for each in tensors), expected))
    assert len(launches) == 2 + 2 * 2
    assert not caplog.records


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float8s_kernel_and_torch_agree_on_any_bits(device, float8_kernel, dtype):
    """In order, whose neighbours show the rounding, and shuffled, which shows the underflows."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype == torch.float32:
        every = torch.stack([every[torch.randperm(2**16)] * (every % 2), every], 1)
    every = every.view(dtype).view(2, -1)
    shuffled = every[:, torch.randperm(2**15)]
    pages = [every, shuffled, shuffled[:, :240].view(2, 3, 80), shuffled[:, -67:]]
    codec = Float8Codec(pages)
    exact = torch.cat([page.flatten(1) for page in pages], 1).view(torch.uint8).to(device)

    def convert(by):
        rows, back = exact.new_zeros(2, codec.block_bytes), torch.zeros_like(exact)
        by.encode(exact, rows)
        by.decode(rows, back)
        return rows, back

    assert all(map(torch.equal, convert(float8_kernel.Float8Kernel(codec)), convert(codec)))


@pytest.mark.parametrize("capability", [80, 90])
def test_float8s_kernel_compiles_at_attach(
    as_if_on_cuda, compiler_cache, monkeypatch, caplog, capability
):
    compile_for(monkeypatch, capability, compiler_cache)
    monkeypatch.setattr(kernel, "move_tile", Launches(lambda *_, **__: None))
    compiled = Launches(no_gpu.float8_kernel.convert_groups.warmup)
    monkeypatch.setattr(no_gpu.float8_kernel, "convert_groups", compiled)
    as_if_on_cuda()
    pages = Pages([kv(BLOCKS, 16, 128)], Workers(0, "copy"), as_float8=True)
    load(pages, save(pages))
    assert not caplog.records
    encode, decode, *later = compiled
    assert later == [encode, decode]


def test_float8_never_waits_for_the_gpu():
    """`Recording` refuses the operators that would."""
    page = kv(2, 64)
    codec, exact = Float8Codec([page]), page.clone().view(torch.uint8)
    rows = torch.empty(2, codec.block_bytes, dtype=torch.uint8)
    with Recording():
        codec.encode(exact, rows)
        codec.decode(rows, exact)
    assert torch.equal(exact.view(page.dtype), rounded(page))


def test_a_launch_for_each_batch_and_no_stale_padding(device, launches, monkeypatch):
    tensors = [noise(BLOCKS, size).to(device) for size in (20_000, 16, 160)]
    pages, expected = attach(tensors), stored(tensors)
    assert slot_size(pages.block_bytes) > pages.block_bytes
    monkeypatch.setattr(staging, "BUFFER_BYTES", 2 * slot_size(pages.block_bytes))
    for buffer in pages._device_copier._staging._free.queue:
        buffer.fill_(STALE)
    launches.clear()
    assert np.array_equal(save(pages), expected)
    expected.flags.writeable = False
    load(pages, expected)
    assert np.array_equal(stored(tensors, OTHER_IDS), expected)
    assert len(launches) == 6


@pytest.mark.parametrize("strides", [(200_000_001, 7, 1), (7, 4_400_000_001, 1)])
def test_a_pool_past_32_bits(device, launches, strides):
    """On the CPU, memory that is never touched costs nothing."""
    tensor = torch.empty_strided((BLOCKS, 2, 7), strides, dtype=torch.uint8, device=device)
    tensor.copy_(noise(BLOCKS, 2, 7))
    check_round_trip(attach([tensor]), [tensor])
    assert len(launches) == 4


def test_a_finely_strided_page_is_left_to_torch(device, launches, caplog):
    tensors = [noise(BLOCKS, 2 * segments.MAX_PIECES + 2).to(device)[:, ::2]]
    assert np.array_equal(save(attach(tensors)), stored(tensors))
    assert not launches
    assert not caplog.records


@pytest.mark.parametrize("fault", ["no Triton", "no GPU for it", "a later launch"])
def test_torch_takes_over_with_one_warning(as_if_on_cuda, monkeypatch, caplog, fault):
    as_if_on_cuda()
    if fault == "no Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, kernel.__name__)
        monkeypatch.delattr(radixkv.transfer, "kernel")
    elif fault == "a later launch":
        monkeypatch.setattr(kernel.PageKernel, "compile", lambda _: None)
    tensors = make("bfloat16")
    pages = attach(tensors)
    assert len(caplog.records) == (fault != "a later launch")
    check_round_trip(pages, tensors)
    (warning,) = caplog.messages
    assert "Triton failed" in warning


@pytest.fixture(scope="module")
def compiler_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("layout", "word"),
    [
        ("large", "b8"),
        ("with scales, off alignment", "b32"),
        ("heads before tokens", "v4.b32"),
        ("K and V outermost", "v4.b32"),
    ],
)
def test_it_compiles_at_attach_to_moves_of_whole_words(
    as_if_on_cuda, compiler_cache, monkeypatch, capability, layout, word
):
    """Each launch goes as far as `triton.compile`, for a GPU that need not be there."""
    compile_for(monkeypatch, capability, compiler_cache)
    monkeypatch.setattr(kernel, "move_tile", compiled := Launches(kernel.move_tile.warmup))
    as_if_on_cuda()
    pages = attach(make(layout))
    # A block at a time, so that some batches' ids are off alignment.
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1)
    load(pages, save(pages))
    gather, scatter, *later = compiled
    assert later == [gather] * len(IDS) + [scatter] * len(IDS)
    for binary in (gather, scatter):
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert re.findall(r"st\.global\.(\S+)", binary.asm["ptx"]) == [word] * 4
        assert binary.asm["ptx"].count(f"ld.global.{word} ") == 4
