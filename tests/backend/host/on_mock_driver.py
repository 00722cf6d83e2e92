"""Drives random launches through the Python, C and Rust host programs, and holds each to a direct reading.

test_agreement.py runs it where the mock is the driver:
python -m tests.backend.host.on_mock_driver FOLDER SEED [PACKAGE...]
"""

import collections
import ctypes
import json
import random
import shutil
import struct
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

import teenyc
from teenyc.backend.host.c_api import c_files
from teenyc.backend.host.rust.crate import rust_files
from teenyc.backend.package import package_files
from teenyc.ir.dtypes import DTYPES
from teenyc.runtime import arrays, cuda, kernel
from teenyc.runtime.package import Manifest
from tests.backend.host.direct_reading import Buffer, Refusal, expected_launches
from tests.backend.host.random_packages import random_package
from tests.packages.mock_driver import Program
from tests.packages.opening import import_package
from tests.packages.rust_programs import RustProgram

STREAM, SCRATCH, LAUNCHES = 77, 2**40, 300
MEMORY = torch.empty(2**28, dtype=torch.uint8)
"""No kernel runs, so it is never touched."""


class Interface:
    """An array that takes the general path every time."""

    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.numpy().__array_interface__ | {"stream": STREAM}


class Caller:
    """Makes up one kernel's calls. Each changes a little of an earlier one, so that a stale decision would show."""

    def __init__(self, rng, packed):
        self.rng, self.packed, self.params = rng, packed, packed.signature.params
        self.earlier = []

    def _value(self, index):
        rng, (_, dtype, is_pointer, *_) = self.rng, self.params[index]
        if is_pointer:  # A start in bytes, and a size in elements.
            usual = index * 2**22 + 2**12
            other = rng.randrange(index + 1) * 2**22 + 2**12 + rng.choice([0, 0, 64, -64])
            start = rng.choice([usual] * (2 + len(self.params)) + [usual + 4, usual + 8, other, other])
            return None if rng.random() < 0.03 else (start, rng.choice([0, 16, 100, *[2**20] * 9]))
        if dtype not in DTYPES or DTYPES[dtype].is_float:
            return rng.randint(-8, 8) / 4
        if dtype == "bool":
            return rng.random() < 0.5
        edges = [DTYPES[dtype].min, DTYPES[dtype].max, 0, 1, max(-3, DTYPES[dtype].min)]
        return rng.choice(edges) if rng.random() < 0.1 else rng.choice([rng.randint(1, 40), 64, 128, 200])

    def next(self):
        rng = self.rng
        instance, grid = rng.choice(self.packed.instances), rng.choice([(1,), (3, 2), (5000,), (2, 1, 2)])
        values = [self._value(index) for index in range(len(self.params))]
        if self.earlier and rng.random() < 0.8:
            old_instance, old_grid, old = rng.choice(self.earlier[-3:])
            changed = rng.randrange(len(values) + 4)
            instance = instance if changed == len(values) else old_instance
            grid = rng.choice([grid, grid, (4, 0), (1, 2**16)]) if changed == len(values) + 1 else old_grid
            values = [values[index] if index == changed else value for index, value in enumerate(old)]
        values[0] = values[0] or (2**12, 0)  # It tells the dtype.
        self.earlier.append((instance, grid, values))
        arguments = []
        for (_, dtype, is_pointer, *_), value in zip(self.params, values, strict=True):
            if is_pointer and value:
                own = DTYPES[instance.bindings.get(dtype, dtype)]
                value = MEMORY[value[0] :][: value[1] * own.bytes].view(getattr(torch, own.array_name))
            arguments.append(value)
        return instance, grid, arguments


def in_c(program, stem, packed, instance, grid, arguments):
    suffixes = [
        f"{name}_{value}"
        for name, value in instance.bindings.items()
        if len({each.bindings[name] for each in packed.instances}) > 1
    ]
    name = "_".join([stem, packed.signature.name, *suffixes])
    passed = [] if packed.signature.grid else [*(*grid, 1, 1)[:3]]
    for (_, dtype, *_), value in zip(packed.signature.params, arguments, strict=True):
        if isinstance(value, float):
            is_half = instance.bindings.get(dtype, dtype) == "f16"
            passed.append(
                int.from_bytes(struct.pack("e", value), "little") if is_half else ctypes.c_float(value)
            )
        else:
            passed += value if isinstance(value, Buffer) else [value]
    size = ctypes.c_size_t()
    if program.call(f"{name}_scratch_size", *passed, ctypes.byref(size)) or program.call(
        name, STREAM, *passed, SCRATCH, size
    ):
        raise Refusal(program.text(f"{stem}_last_error"))
    return size.value


def in_python(launch, instance, signature, arguments):
    sizes.clear()
    try:
        launch(*arguments, **{const.name: instance.bindings[const.name] for const in signature.consts})
    except teenyc.LaunchError as refused:
        raise Refusal(str(refused)) from None
    return sum(sizes)


def check_package(rng, folder, tally):
    package, module = Manifest(folder).read_all(), import_package(folder)
    variants = [
        each for packed in package.kernels for one in packed.instances for each in one.targets["sm_90"]
    ]
    program = Program(folder / f"{folder.name}.c", variants, folder.parent).start()
    program.watch(cuda.driver())
    compiled = {"C": program}
    if shutil.which("rustc"):
        compiled["Rust"] = RustProgram(folder, package, folder.parent).start()
    for packed in package.kernels:
        caller, signature, own = Caller(rng, packed), packed.signature, getattr(module, packed.signature.name)
        for _ in range(LAUNCHES):
            instance, grid, arguments = caller.next()
            plain = [
                (Buffer(0, 0) if value is None else Buffer(value.data_ptr(), value.numel()))
                if param.is_pointer
                else value
                for param, value in zip(signature.params, arguments, strict=True)
            ]
            if rng.random() < 0.1 and all(each.extent for each in plain if isinstance(each, Buffer)):
                arguments = [
                    Interface(each) if isinstance(each, torch.Tensor) else each for each in arguments
                ]
            try:
                expected, size = expected_launches(signature, instance, grid, plain, SCRATCH, STREAM)
                refusal = None
            except Refusal as refused:
                expected, refusal = [], str(refused)
            tally["refused" if refusal else f"{len(expected)} steps"] += 1
            tally.update({f"ran {each.binary.image[-24:].hex()}" for each in expected})
            hosts = {
                language: partial(in_c, each, folder.name, packed, instance, grid, plain)
                for language, each in compiled.items()
            }
            hosts["Python"] = partial(
                in_python, own if signature.grid else own[grid], instance, signature, arguments
            )
            tally.update(list(hosts))
            for language, host in hosts.items():
                (launches := compiled.get(language, program).launches).clear()
                context = language, signature.name, grid, plain
                try:
                    taken = host()
                except Refusal as refused:
                    assert refusal and refusal in str(refused), (*context, refusal, refused)
                else:
                    assert not refusal and (taken == size or not expected), (*context, refusal, taken)
                assert launches == expected, context


def main(folder, seed, *built):
    rng, tally, read, check = (
        random.Random(seed),
        collections.Counter(),
        arrays._from_torch,
        kernel.check_request,
    )
    warnings.simplefilter("ignore", teenyc.PerformanceWarning)
    arrays._from_torch = lambda *args: read(*args)._replace(device=0)
    kernel.check_request = lambda *args: tally.update(["general path"]) or check(*args)
    torch._C._cuda_getCurrentRawStream = lambda device: STREAM
    torch._C._cuda_cudaCachingAllocator_raw_alloc = cuda.allocate = lambda size, stream: (
        sizes.append(size) or SCRATCH
    )
    torch._C._cuda_cudaCachingAllocator_raw_delete = cuda.free = lambda *args: None

    package, made_up = random_package(rng, [1, 2, 3, 5, 18]), Path(folder, "made_up")
    made_up.mkdir()
    sources = {name: text.encode() for name, text in c_files(made_up.name, package).items()}
    sources |= rust_files(made_up.name, package)
    for name, contents in (package_files(package) | sources).items():
        (made_up / name).write_bytes(contents)
    assert b"areApart(value" in sources["made_up.c"] and b"are_apart(&" in sources["lib.rs"]
    for each in (made_up, *map(Path, built)):
        check_package(rng, each, tally)
    counts = {name: count for name, count in tally.items() if not name.startswith("ran ")}
    print(json.dumps(counts | {"cubins run": len(tally) - len(counts)}))


sizes = []
if __name__ == "__main__":
    main(*sys.argv[1:])
