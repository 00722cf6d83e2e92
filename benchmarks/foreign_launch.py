"""Launches PTX as teenygrad does: less its debug sections, compiled by the driver, on the caller's grid."""

import ctypes
import math
import re

import torch

from teenyc.runtime import cuda

_THREADS = 128
_SCALARS = {"f32": ctypes.c_float, "f64": ctypes.c_double, "i64": ctypes.c_int64, "u64": ctypes.c_uint64}


class ForeignKernel:
    """`kernel[grid](*arguments)` takes tensors and numbers, and checks nothing."""

    def __init__(self, binary, dtypes):
        """`dtypes` are those of the parameters, as text."""
        code = re.split(rb"^\s*(?:\.file|\.section\s+\.debug_)", binary.image, flags=re.MULTILINE)[0]
        self._binary, self._dtypes = binary, dtypes
        self._function = cuda.device(0).function(binary._replace(image=code))

    def __getitem__(self, grid):
        grid = (*grid, 1, 1)[:3]
        size = self._binary.scratch_bytes * math.prod(grid)
        scratch = torch.zeros(size, dtype=torch.uint8, device="cuda") if size else None

        def launch(*arguments, **_consts):
            values = [
                ctypes.c_void_p(each.data_ptr())
                if torch.is_tensor(each)
                else _SCALARS.get(dtype, ctypes.c_int32)(each)
                for each, dtype in zip(arguments, self._dtypes, strict=True)
            ]
            values += [ctypes.c_void_p(scratch.data_ptr() if size else None), ctypes.c_void_p()]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            shape = (*grid, _THREADS, 1, 1, self._binary.shared_bytes)
            cuda.call("cuLaunchKernel", self._function, *shape, stream, pointers, None)

        return launch
