"""Launches of hand-made plans, read back from the mock driver's log. test_mock_driver.py runs this file."""
# ruff: noqa: F811 (fixtures are imported)

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teenyc
from teenyc.ir import expr
from teenyc.ir.plans import (
    Computed,
    HostDescriptor,
    Scratch,
    TensorMap,
)
from teenyc.ir.signature import Param, Signature
from teenyc.runtime import cuda
from teenyc.runtime.kernel import Kernel
from teenyc.tuning.tuner import Tuner
from tests.buffers import cdiv
from tests.runtime.mock_launches import (  # noqa: F401 (some are fixtures)
    POINTERS,
    SIGNATURE,
    USER_GRID,
    Ladder,
    Launched,
    N,
    OnDevice,
    bits,
    current_context,
    events,
    set_in_driver,
    simple,
    torch,
    variant,
)
from tests.runtime.samples import kernels


def test_each_kind_of_scalar():
    values = {"bool": True, "i8": -2, "u64": 2**64 - 1, "f16": 1.5, "bf16": -2.0, "f32": 0.1, "f64": 0.1}
    signature = Signature("kernel", (*POINTERS, *(Param(dtype, dtype, False) for dtype in values)))
    kernel, x = (
        Kernel(Ladder(variant(("all", ("x", "y", *values), USER_GRID)), signature=signature)),
        OnDevice(),
    )
    for half, half_bits in ((1.5, 0x3E00), (0.0, 0), (-0.0, 0x8000)):
        kernel[3, 2](x, None, **values | {"f16": half})
        passed = [x.address, 0, 1, 2**64 - 2, 2**64 - 1, half_bits, 0xC000, bits(0.1), bits(0.1, "d"), 0, 0]
        assert events() == [Launched("all", [3, 2, 1], 128, 0, 100, passed)]


@pytest.mark.parametrize("library", ["torch", "other"])
def test_steps_share_scratch_and_get_their_own_grids_and_descriptors(request, library):
    plan = variant(
        ("pack", ("x", "packed", "rows"), (expr.cdiv(N, 8), 1, 1)),
        ("skipped", ("x",), (expr.sub(N, 32), 1, 1)),
        ("use", ("packed_tiles", "y_tiles", "partial", "alpha"), (expr.SM_COUNT, expr.grid(0), 1)),
        own_scratch=128,
        computed=(Computed("rows", "i32", expr.cdiv(N, 4)),),
        scratch=(Scratch("packed", "f32", N), Scratch("partial", "f16", 300)),
        descriptors=tuple(
            HostDescriptor(f"{base}_tiles", base, (expr.cdiv(N, 4), 4), (4, 1), False)
            for base in ("packed", "y")
        ),
        maps=tuple(TensorMap(name, 7, 4, (8, 4), 0) for name in ("packed_tiles", "y_tiles")),
    )
    kernel, tensors = Kernel(Ladder(plan)), request.getfixturevalue("torch") if library == "torch" else None
    pairs = [[tensors.zeros(64) if tensors else OnDevice() for _ in range(2)] for _ in range(3)]
    for stream, pair in enumerate(pairs, 5):
        kernel[2](*pair, 32, stream / 2, stream=stream)
        x, y = (each.data_ptr() if tensors else each.address for each in pair)
        (_, block, size, allocated_on), pack, use, freed = events()
        # 128 bytes, 600 bytes, then 128 for each of 4 and of 20 programs, each part on a boundary of 256.
        assert (size, allocated_on, freed[:2]) == (256 + 768 + 512 + 2560, stream, ("free", block))
        assert pack == Launched("pack", [4, 1, 1], 128, stream, 100, [x, block, 8, block + 1024, 0])
        maps = [[base, 4, 8, 16, 4] for base in (block, y)]
        assert use == Launched(
            "use", [10, 2, 1], 128, stream, 100, [*maps, block + 256, bits(stream / 2), block + 1536, 0]
        )


@pytest.mark.parametrize("library", ["torch", "other"])
def test_a_launch_writes_its_tables_first_and_waits_for_nothing(request, set_in_driver, library):
    params = (
        Param("xs", "f32", True, True),
        Param("small", "i16", False, True),
        Param("ns", "i64", False, True),
    )
    plan = variant(("use", ("xs", "small", "ns", "xs.len", "small.len"), USER_GRID))
    kernel = Kernel(Ladder(plan, signature=Signature("kernel", params)))
    tensors = request.getfixturevalue("torch") if library == "torch" else None
    set_in_driver("mock_capturing", 1)  # It then refuses to wait.
    for count, parts in ((2, [5]), (2, [5]), (505, [508]), (1100, [508, 508, 87])):
        xs = [tensors.zeros(4) if tensors else OnDevice(4) for _ in range(count)]
        kernel[1](xs, [1, 2, 3, 4, -1], [-count], stream=5)
        (_, block, size, _), *uploads, use, freed = events()
        words = [
            *(x.data_ptr() if tensors else x.address for x in xs),
            0x0004000300020001,
            0xFFFF,
            2**64 - count,
        ]
        assert uploads == [
            Launched("teenyc_upload", [1, 1, 1], 512, 5, 100, [block + 8 * at, part, *words[at : at + part]])
            for at, part in zip(range(0, len(words), 508), parts, strict=True)
        ]
        assert use.arguments[:5] == [block, block + 8 * count, block + 8 * count + 16, count, 5]
        assert size >= 8 * len(words) and freed[:2] == ("free", block)


def test_threads_without_a_context_share_a_launch(torch):
    kernel, tensors = Kernel(Ladder(simple())), [torch.zeros(64) for _ in range(4)]

    def work(index):
        for _ in range(300):
            kernel[1](tensors[index], tensors[index], 64, float(index), stream=index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    launched = events()
    assert len(launched) == 1200
    for event in launched:
        assert event.arguments[:4] == [*[tensors[event.stream].data_ptr()] * 2, 64, bits(event.stream)]


def test_the_tensors_device_is_used_when_another_is_current(torch):
    kernel, x = Kernel(Ladder(simple())), torch.zeros(8)
    with cuda.device(1).current():
        for _ in range(2):
            kernel[1](x, x, 8, 1.0)
        assert cuda.device(1).is_current()
    assert [event.context for event in events()] == [100, 100]


def test_arrays_on_two_streams_are_ordered_before_and_after():
    kernel, x, y = Kernel(Ladder(simple())), OnDevice(stream=5), OnDevice(stream=6)
    kernel[1](x, y, 8, 1.0)
    before, launch, after = events()
    assert (before, launch.stream, after) == (("wait", 5, 6), 5, ("wait", 6, 5))
    kernel[1](x, x, 8, 1.0, stream=9)
    before, launch = events()
    assert (before, launch.stream) == (("wait", 9, 5), 9)


def test_arrays_on_different_devices():
    with pytest.raises(teenyc.LaunchError, match="`x` is on the CPU and `y` is on cuda:0"):
        Kernel(Ladder(simple()))[1](np.zeros(8, np.float32), OnDevice(), 8, 1.0)


def test_shared_memory():
    Kernel(Ladder(simple(shared=100000)))[1](OnDevice(), OnDevice(), 8, 1.0)
    with pytest.raises(
        teenyc.LaunchError, match=r"needs 100001 bytes.*Mock GPU has 100000.*BLOCK=64, num_stages"
    ):
        Kernel(Ladder(simple(shared=100001)))[1](OnDevice(), OnDevice(), 8, 1.0, BLOCK=64)
    assert len(events()) == 1


@pytest.mark.parametrize(("status", "error"), [(700, teenyc.KernelFault), (701, teenyc.LaunchError)])
def test_a_failed_launch_is_raised_and_frees_its_scratch(set_in_driver, status, error):
    set_in_driver("mock_launch_status", status)
    with pytest.raises(error, match=f"mock error .CUDA error {status}"):
        Kernel(Ladder(simple(own_scratch=128)))[1](OnDevice(), OnDevice(), 8, 1.0)
    assert [event[0] for event in events()] == ["allocate", "free"]


def test_the_sanitizer_cannot_be_captured(set_in_driver):
    kernel = Kernel(Ladder(simple(scratch=(Scratch("record", "i64", 5),), fault_sites=("a load",))))
    kernel[1](OnDevice(), OnDevice(), 8, 1.0)
    set_in_driver("mock_capturing", 1)
    with pytest.raises(teenyc.LaunchError, match="cannot capture"):
        kernel[1](OnDevice(), OnDevice(), 8, 1.0)


def test_tuning_on_copies_then_a_remembered_winner(torch, set_in_driver):
    code, x, y = kernels().scale._code, torch.zeros(256), torch.zeros(256)
    ladder = Ladder(simple())
    ladder.stand_in_for(code)
    code.signature, code.contract = SIGNATURE, ladder.contract
    kernel = Kernel(code, Tuner(code, [{"BLOCK": block} for block in (16, 64, 32)], ["n"]))

    def launched():
        kernel[lambda named: cdiv(named["n"], named["BLOCK"])](x, y, 256, 1.0)
        return events()

    set_in_driver("mock_capturing", 1)
    with pytest.warns(UserWarning, match="cannot be tuned while"):
        assert [event.grid[0] for event in launched()] == [16]
    set_in_driver("mock_capturing", 0)
    *trials, final = launched()
    assert (final.grid[0], final.arguments[1]) == (4, y.data_ptr())
    assert {event[1] for event in trials if event[0] == "allocate"} == {
        e[1] for e in trials if e[0] == "free"
    }
    for trial in (event for event in trials if isinstance(event, Launched)):
        source, target = trial.arguments[:2]
        assert source == x.data_ptr() and target != y.data_ptr() and (target - y.data_ptr()) % 256 == 0
    lookups = ladder.lookups
    assert (launched(), ladder.lookups) == ([final], lookups)
