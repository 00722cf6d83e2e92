"""Links generated C against a mock of the driver, and records what it launches."""

import ctypes
import shutil
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import pytest

from teenyc.backend.host.uploads import UPLOADER
from teenyc.ir.plans import Binary, Step
from tests.tools.command import run_program

STRICT = ["-Wall", "-Wextra", "-Werror"]
MOCK = Path(__file__).with_suffix(".c")
HOOK = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_uint), c_uint, c_void_p, POINTER(c_void_p))


def compiler(name="gcc"):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def build_mock(folder):
    run_program(compiler(), "-shared", "-fPIC", MOCK, "-o", folder / "libcuda.so.1")
    return folder / "libcuda.so.1"


def variants_of(package):
    ladders = [
        ladder for kernel in package.kernels for each in kernel.instances for ladder in each.targets.values()
    ]
    return [variant for ladder in ladders for variant in ladder]


class Map(NamedTuple):
    """A tensor map as the driver was told it: innermost axis first, and pitches in bytes."""

    base: int
    may_overread: bool
    data_type: int
    swizzle: int
    fill: int
    sizes: list[int]
    pitches: list[int]
    box: list[int]


class Launch(NamedTuple):
    step: Step
    binary: Binary
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    stream: int | None
    arguments: list
    """Each a Map, or the 64 bits of its slot."""


class Program:
    """`variants` are those that the C file holds."""

    def __init__(self, source, variants, folder):
        objects = folder / "generated.o", folder / "mock.o"
        run_program(compiler(), *STRICT, "-fPIC", "-c", source, "-o", objects[0])
        run_program(compiler(), "-fPIC", "-c", MOCK, "-o", objects[1])
        # -Bsymbolic keeps it to the mock where a real driver is loaded too.
        run_program(
            compiler(),
            "-shared",
            "-Wl,-Bsymbolic",
            "-Wl,--no-undefined",
            *objects,
            "-o",
            folder / "program.so",
        )
        self._path = folder / "program.so"
        self._listen(variants)

    def _listen(self, variants):
        self._copies = 0
        self._steps = [pair for each in variants for pair in zip(each.plan.steps, each.binaries, strict=True)]
        self._hook = HOOK(self._record)

    def start(self):
        """As in a new process."""
        self._copies += 1
        self.library = self.functions = ctypes.CDLL(shutil.copy(self._path, f"{self._path}.{self._copies}"))
        self.watch(self.library)
        self.launches, self.uploaded = [], {}
        return self

    def watch(self, driver):
        """Its launches go into `launches` too."""
        c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(self._hook, c_void_p).value

    def __getitem__(self, name):
        return c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        c_int.in_dll(self.library, name).value = value

    def call(self, name, *arguments):
        """A plain integer goes as 64 bits."""
        return getattr(self.functions, name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))

    def text(self, name):
        function = getattr(self.functions, name)
        function.restype = ctypes.c_char_p
        return function().decode()

    def _record(self, image, sizes, shared, stream, pointers):
        found = ctypes.cast(image, POINTER(ctypes.c_char))
        if found[:4] == UPLOADER.image[:4] and found[: len(UPLOADER.image)] == UPLOADER.image:
            address, count, words = (ctypes.cast(pointers[place], POINTER(c_uint64)) for place in range(3))
            self.uploaded |= {address[0] + 8 * place: words[place] for place in range(count[0])}
            return
        step, binary = next(
            (step, binary)
            for step, binary in self._steps
            if all(found[at] == binary.image[at : at + 1] for at in range(len(binary.image)))
        )
        maps, arguments = {layout.name for layout in binary.tensor_maps}, []
        for index, name in enumerate([*step.arguments, "", ""]):
            words = ctypes.cast(pointers[index], POINTER(c_uint64))
            if name in maps:
                rank = words[2]
                axes = words[6 : 6 + rank], words[10 : 9 + rank], words[12 : 12 + rank]
                arguments.append(Map(words[0], bool(words[1]), *words[3:6], *axes))
            else:
                arguments.append(words[0])
        self.launches.append(
            Launch(step, binary, tuple(sizes[:3]), tuple(sizes[3:6]), shared, stream, arguments)
        )
