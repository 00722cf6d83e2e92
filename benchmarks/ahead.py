"""Compiles launches into the disk cache on every core, before any is run. Tensors may be on the `meta` device."""

import multiprocessing

import torch

from benchmarks.profiles import ARCH, SM_COUNT
from teenyc.ir import expr
from teenyc.runtime.arguments import config_of

_DTYPES = {torch.bfloat16: "bf16", torch.float32: "f32"}
_launches = []
"""Workers inherit them, since a kernel cannot be pickled."""


def launch_of(kernel, grid, arguments, settings):
    """A launch's configuration and leaves on an H100, where the buffers are apart and their storage is aligned."""
    signature = kernel._code.signature
    leaves = {expr.grid(axis): count for axis, count in enumerate((*grid, 1, 1)[:3])} | {
        expr.SM_COUNT: SM_COUNT
    }
    for place, (param, value) in enumerate(zip(signature.params, arguments, strict=True), 1):
        if param.is_pointer:
            leaves[expr.address(param.name)] = (place << 36) + value.storage_offset() * value.itemsize
            leaves |= {expr.extent(param.name): value.numel(), expr.before(param.name): 0}
        elif isinstance(value, int):
            leaves[expr.arg(param.name)] = value
    dtype = {"D": _DTYPES[arguments[0].dtype]} if any(each.name == "D" for each in signature.dtypes) else {}
    return config_of(signature, settings | dtype), leaves


def _compile(place):
    kernel, *launch = _launches[place]
    kernel._code.variant(*launch_of(kernel, *launch), ARCH)


def compile_ahead(launches):
    """Each is a kernel, a grid, arguments and settings. It must come before the process first uses CUDA."""
    _launches[:] = launches
    with multiprocessing.get_context("fork").Pool() as workers:
        workers.map(_compile, range(len(_launches)), chunksize=1)
