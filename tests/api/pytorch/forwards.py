"""Forward functions of two 3 x 4 matrices, each with the same thing in torch."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

import teenyc

SOURCE = Path(__file__).with_suffix(".rs")
kernels = teenyc.load(SOURCE)
CASES = {}
_serial_numbers = itertools.count()


def auto(forward, **options):
    return teenyc.Op(f"tests::auto_{next(_serial_numbers)}", forward, backward="auto", **options)


def equals(in_torch):
    def register(forward):
        CASES[forward.__name__] = auto(forward), in_torch
        return forward

    return register


def times(a, b, y=None):
    y = a.new_empty(a.shape) if y is None else y
    kernels.product(a, b, y, *a.shape, *a.stride(), *b.stride(), *y.stride())
    return y


@equals(torch.mul)
def one_launch(a: Tensor, b: Tensor) -> Tensor:
    return times(a, b)


@equals(lambda a, b: a * a + b)
def one_tensor_twice(a: Tensor, b: Tensor) -> Tensor:
    return times(a, a) + b


@equals(lambda a, b: a * b * b * a)
def intermediates(a: Tensor, b: Tensor) -> Tensor:
    return times(times(times(a, b), b), a)


@equals(lambda a, b: ((a.T + 1).float().to(a.dtype) * b.T).tanh() * a.T)
def torch_ops_between(a: Tensor, b: Tensor) -> Tensor:
    return times(times((a.T + 1).float().to(a.dtype), b.T.contiguous()).tanh(), a.T)


@equals(lambda a, b: a[1:, ::2] * b[:2, 1:3])
def slices_read(a: Tensor, b: Tensor) -> Tensor:
    return times(a[1:, ::2], b[:2, 1:3])


@equals(lambda a, b: a * b[1])
def expanded_read(a: Tensor, b: Tensor) -> Tensor:
    return times(a, b[1].expand(a.shape))


@equals(lambda a, b: a * b.flatten()[:8].unfold(0, 4, 2))
def overlapping_read(a: Tensor, b: Tensor) -> Tensor:
    return times(a, b.flatten()[:8].unfold(0, 4, 2))


@equals(lambda a, b: (a * b).T.flatten())
def transpose_written(a: Tensor, b: Tensor) -> Tensor:
    y = a.new_empty(a.numel())
    times(a, b, y.view(a.shape[::-1]).T)
    return y


@equals(lambda a, b: torch.cat([a * b, a * a], 1))
def halves_written_in_turn(a: Tensor, b: Tensor) -> Tensor:
    y = a.new_empty(a.shape[0], 2 * a.shape[1])
    left, right = y.chunk(2, 1)
    times(a, b, left)
    times(a, a, right)
    return y


@equals(lambda a, b: torch.cat([a.sin(), a.cos(), b], 1))
def halves_written_at_once(a: Tensor, b: Tensor) -> Tensor:
    (rows, n), y = a.shape, torch.cat([b, b, b], 1)
    kernels.waves(a.contiguous(), y[:, :n], y[:, n : 2 * n], rows, n, 3 * n)
    return y


@equals(lambda a, b: torch.stack([a + b, (a + b) * b]))
def one_part_from_another(a: Tensor, b: Tensor) -> Tensor:
    y = a.new_empty(2, *a.shape)
    y[0] = a + b
    times(y[0], b, y[1])
    return y


@equals(lambda a, b: torch.cat([b[:1], a[1:] * a[1:]]))
def result_overwritten(a: Tensor, b: Tensor) -> Tensor:
    y = times(a, b).copy_(b)
    times(a[1:], a[1:], y[1:])
    return y


@equals(lambda a, b: (a * a + b * b).sum(0))
def zeros_added_to(a: Tensor, b: Tensor) -> Tensor:
    sums = torch.zeros(a.shape[1], dtype=a.dtype, device=a.device)
    for x in (a, b):
        kernels.add_squares(x.contiguous(), sums, *x.shape)
    return sums


@equals(lambda a, b: 2 * (a + b))
def update_in_place(a: Tensor, b: Tensor) -> Tensor:
    y = b.clone(memory_format=torch.contiguous_format)
    kernels.add_and_double(a.contiguous(), y, y.numel())
    return y


@equals(lambda a, b: ((a * b).sin(), (a * b).cos(), a.argmax(1)))
def several_outputs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sines, cosines = a.new_empty(a.shape), a.new_empty(a.shape)
    kernels.waves(times(a, b), sines, cosines, *a.shape, a.shape[1])
    return sines, cosines, a.argmax(1)


@equals(lambda a, b: a * a * b / a.detach().square().max())
def statistic_with_no_derivative(a: Tensor, b: Tensor) -> Tensor:
    y, peak = a.new_empty(a.shape), a.new_zeros(1)
    kernels.square_and_peak(a.contiguous(), y, peak, a.numel())
    return y * b / peak.detach()


@equals(lambda a, b: 15 * a + 3 * b)
def optional_pointer(a: Tensor, b: Tensor) -> Tensor:
    y, z = a.new_empty(a.shape), a.new_empty(a.shape)
    kernels.triple[2](a.contiguous(), b, y, a.numel(), 5.0, BLOCK=16)
    kernels.triple[2](b.contiguous(), None, z, a.numel(), 5.0, BLOCK=16)
    return y + z


@equals(lambda a, b: (a * b).softmax(1))
def output_reread(a: Tensor, b: Tensor) -> Tensor:
    kernels.softmax(times(a, b), y := a.new_empty(a.shape), *a.shape)
    return y


@equals(lambda a, b: (a * b).softmax(1) + b)
def output_changed_so_not_reread(a: Tensor, b: Tensor) -> Tensor:
    return output_reread(a, b).add_(b)


_tuned = kernels.triple.tune(BLOCK=[4, 16])


@equals(lambda a, b: 3 * a * b)
def tuned_with_a_grid_function(a: Tensor, b: Tensor) -> Tensor:
    y = a.new_empty(a.shape)
    _tuned[lambda named: -(-named["x"].numel() // named["BLOCK"])](times(a, b), None, y, y.numel(), 1.0)
    return y


@equals(lambda a, b: a.flatten()[[5, 0, 5, 2]] * b[0].detach() + b[1])
def integers_and_a_list_of_constants(a: Tensor, b: Tensor) -> Tensor:
    y, places = a.new_empty(4), torch.tensor([5, 0, 5, 2], device=a.device)
    kernels.pick(a.contiguous(), places, [b[0].detach().contiguous()], y, 4)
    return y + b[1]


@equals(lambda a, b: a * b * b)
def another_op_inside(a: Tensor, b: Tensor) -> Tensor:
    return times(CASES["one_launch"][0](a, b), b)
