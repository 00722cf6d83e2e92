"""Arrays with canaries around them."""

import math

import numpy as np

CANARY = -77
_MARGIN = 64


def cdiv(a, b):
    return -(-a // b)


def element_strides(*arrays):
    return [stride // array.itemsize for array in arrays for stride in array.strides]


class Guarded:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self._made = []

    def output(self, *shape, dtype=np.float32, skew=0, padding=0):
        """A view that starts `skew` elements past a 16-byte boundary, with `padding` after each row."""
        padded = (*shape[:-1], shape[-1] + padding)
        buffer = np.full(math.prod(padded) + 2 * _MARGIN, CANARY, dtype)
        assert buffer.ctypes.data % 16 == 0

        def view(of):
            return of[_MARGIN + skew :][: math.prod(padded)].reshape(padded)[..., : shape[-1]]

        outside = np.ones(buffer.size, bool)
        view(outside)[...] = False
        self._made.append((buffer, outside))
        return view(buffer)

    def random(self, *shape, **layout):
        view = self.output(*shape, **layout)
        view[...] = self.rng.standard_normal(shape)
        return view

    def check(self):
        for buffer, outside in self._made:
            np.testing.assert_array_equal(
                buffer[outside].astype(np.float64), CANARY, "memory outside a view was written"
            )
