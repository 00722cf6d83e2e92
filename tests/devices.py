"""Runs one test body on the CPU executor, as native code and on the GPU."""

import functools
import importlib.util
from unittest import mock

import numpy as np

from teenyc.runtime.processors import cpu_setting
from tests.guard_pages import guarded


@functools.cache
def has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def on_cpu(kernel, cpu):
    """The same kernel, as if it had been loaded with that `cpu=`."""
    if kernel._code.cpu != (setting := cpu_setting(cpu)):
        kernel._code.cpu = setting
        kernel._launchers.clear()
        kernel._entry.forget()
        kernel._entry.launch = None
    return kernel


def launch_on_cpu(kernel, grid, *args, **keywords):
    on_cpu(kernel, "reference")[grid](*args, **keywords)


def launch_natively(kernel, grid, *args, **keywords):
    """Each NumPy argument ends at a guard page, or as near to one as its alignment allows."""
    with guarded(args) as moved:
        on_cpu(kernel, "native")[grid](*moved, **keywords)


def launch_natively_with_gpu_plan(kernel, grid, *args, **keywords):
    """Native code gives the values, and the kernel is left with the variants that a GPU would have got."""
    with mock.patch("teenyc.runtime.on_cpu.run"):
        launch_on_cpu(kernel, grid, *args, **keywords)
    with mock.patch.object(kernel._code, "_candidates", {}):
        launch_natively(kernel, grid, *args, **keywords)


def launch_on_gpu(kernel, grid, *args, **keywords):
    """Copies the NumPy arguments to the GPU and back, keeping their strides, alignment and overlap."""
    import torch

    mirrors = {}

    def mirrored(array):
        if not isinstance(array, np.ndarray):
            return type(array)(map(mirrored, array)) if isinstance(array, list | tuple) else array
        owner = array
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        if id(owner) not in mirrors:
            raw = owner.reshape(-1, order="A").view(np.uint8)
            mirrors[id(owner)] = raw, torch.from_numpy(raw.copy()).cuda()
        raw, copy = mirrors[id(owner)]
        dtype = getattr(torch, array.dtype.name)
        if array.size == 0:
            return torch.empty(array.shape, dtype=dtype, device="cuda")
        strides = [stride // array.itemsize for stride in array.strides]
        offset = (array.ctypes.data - raw.ctypes.data) // array.itemsize
        return copy.view(dtype).as_strided(array.shape, strides, offset)

    try:
        kernel[grid](*map(mirrored, args), **keywords)
    finally:
        for raw, copy in mirrors.values():
            if raw.flags.writeable:
                raw[:] = copy.cpu().numpy()
