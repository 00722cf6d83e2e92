"""Compares a derived kernel with torch's autograd in float64."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import teenyc
from tests.passes.harness import OWN_TILES
from tests.passes.harness import kernel as eager_kernel

TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


@dataclass
class Case:
    """`body` is a kernel's. Its parameters are the inputs, the outputs and then `others`, in that order."""

    body: str
    inputs: dict
    """By name, a shape or the values."""
    reference: Callable
    """From the inputs as torch's tensors, the output `y`, or a dict of outputs."""
    grid: int | tuple = 1
    others: dict = field(default_factory=dict)
    items: str = ""

    def source(self, outputs):
        params = [f"{name}: T::Pointer<D>" for name in dict.fromkeys([*self.inputs, *outputs])]
        params += [f"{name}: {_type_of(value)}" for name, value in self.others.items()]
        return f"{self.items}\n#[kernel]\nfn k<T: Triton, D: Float>({', '.join(params)}) {{\n{self.body}\n}}"


def _type_of(value):
    if isinstance(value, np.ndarray):
        return "T::Pointer<i32>" if value.dtype == np.int32 else "T::Pointer<D>"
    return "i32" if isinstance(value, int) else "f32"


def _as_tensor(array):
    return torch.from_numpy(array.astype(np.float64))


def check(case, launch, dtype=np.float64, overwrite=False, with_outputs=False, eager=False, **options):
    """Returns the derived kernel. Unless `with_outputs`, the forward kernel's outputs are passed as None.

    With `eager`, it keeps its tiles and gets every legal rewrite.
    """
    rng = np.random.default_rng(0)
    inputs = {
        name: (rng.standard_normal(given) if isinstance(given, tuple) else np.array(given)).astype(dtype)
        for name, given in case.inputs.items()
    }
    leaves = [_as_tensor(array).requires_grad_() for array in inputs.values()]
    outputs = case.reference(*leaves)
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    seeds = [rng.standard_normal(each.shape).astype(dtype) for each in outputs.values()]
    expected = torch.autograd.grad(list(outputs.values()), leaves, list(map(_as_tensor, seeds)))

    earlier = [np.full_like(array, np.nan if overwrite else 0.5) for array in inputs.values()]
    gradients = [each.copy() for each in earlier]
    text = case.source(outputs)
    kernel = eager_kernel(text, disabled=OWN_TILES, **options) if eager else teenyc.loads(text, **options).k
    derived = kernel.vjp(inputs=inputs, outputs=outputs, overwrite=overwrite)
    written = [outputs[name].detach().numpy().astype(dtype) for name in outputs if name not in inputs]
    unread = written if with_outputs else [None] * len(written)
    others = [v.astype(dtype) if _type_of(v) == "T::Pointer<D>" else v for v in case.others.values()]
    launch(derived, case.grid, *inputs.values(), *unread, *others, *seeds, *gradients)
    for name, got, wanted in zip(inputs, gradients, expected, strict=True):
        wanted = wanted.numpy() + (0 if overwrite else 0.5)
        bound = TOLERANCES[np.dtype(dtype).name] * max(np.abs(wanted).max(), 1e-3)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=bound, err_msg=name)
    return derived


def plan_of(kernel):
    (variant,) = kernel._variants()
    return variant.plan


def has_atomics(kernel):
    return any(" atomic " in step.ir for step in plan_of(kernel).steps)
