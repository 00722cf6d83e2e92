"""Compares a derived kernel with central differences of its forward kernel, which the executor runs as written."""

import random
import re
import time
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np

from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.ir.codes import Code
from teenyc.ir.dtypes import DType
from teenyc.ir.options import Options
from teenyc.library import loads_with
from teenyc.runtime import on_cpu
from tests.fuzz.compare import Outcome, failed
from tests.fuzz.gradients.formulas import maps, products, rows, windows
from tests.fuzz.gradients.kernel import Kernel
from tests.fuzz.gradients.programs import control, lanes, memory
from tests.fuzz.gradients.shared_loops import shared_loops
from tests.fuzz.gradients.softmaxes import attention, softmaxes
from tests.passes.harness import OWN_TILES, function_of

FAMILIES = {
    each.__name__: each
    for each in (maps, rows, softmaxes, control, products, windows, lanes, memory, attention, shared_loops)
}
_TURNS = [*FAMILIES, "softmaxes", "control", "maps", "windows", "lanes"]
_EAGER = {"disabled": OWN_TILES, "eager": True}
_OPTIONS = [
    *[{}] * 5,
    {"deterministic": True},
    {"deterministic": True, "disabled": OWN_TILES},
    {"disabled": OWN_TILES},
    *[_EAGER] * 2,
    {"optimize": False},
    {"sanitize": True},
]
_REMARKS = [
    "no result depends",
    "read from the forward pass",
    "summed on the way",
    "kept in scratch",
    "scattered",
    "a second step sums",
    "adds it once at the end",
    "so the loop carries one",
]
_STEPS = (1e-5, 1e-6, 1e-7)
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}
REFUSED, NOT_SMOOTH = "refused", "not smooth or not finite at its data"


def family_of(seed):
    return _TURNS[seed % len(_TURNS)]


def generate(seed):
    FAMILIES[family_of(seed)](kernel := Kernel(seed))
    return kernel


class Setting(NamedTuple):
    options: dict
    overwrite: bool
    absent: list
    """The inputs and outputs whose gradients are passed as None."""
    twice: list
    """Two inputs that are one array, with one gradient."""
    without_outputs: bool
    """Whether the outputs that are only written are passed as None."""

    @staticmethod
    def of(seed, kernel):
        rng, arrays = random.Random(f"setting {seed}"), kernel.arguments
        roles = {"input": kernel.inputs, "output": kernel.outputs}
        absent = [
            (role, rng.choice(names)) for role, names in roles.items() if names[1:] and rng.random() < 0.2
        ]
        whole = [name for name in kernel.inputs if name[0] == "x" and not np.isnan(arrays[name]).any()]
        pairs = [[a, b] for a in whole for b in whole if a < b and arrays[a].shape == arrays[b].shape]
        # A pointer that chooses between two buffers tells them apart by their addresses.
        is_twice = pairs and not absent and "load: chosen" not in kernel.features and rng.random() < 0.4
        # Most kernels that read what they write are refused under `deterministic`.
        options = rng.choice(
            [each for each in _OPTIONS if family_of(seed) != "memory" or "deterministic" not in each]
        )
        if family_of(seed) == "shared_loops" and rng.random() < 0.9:
            options = _EAGER | {"deterministic": True} if rng.random() < 0.4 else _EAGER
        return Setting(
            options, rng.random() < 0.5, absent, rng.choice(pairs) if is_twice else [], rng.random() < 0.25
        )


class _Comparison:
    def __init__(self, kernel, setting):
        self.kernel, self.setting, self.numbers = kernel, setting, kernel.numbers
        self.forward = function_of(kernel.source(), D=DType.F64)
        self.seeds = {
            name: self._random(name) for name in kernel.outputs if ("output", name) not in setting.absent
        }
        self.wanted = [
            name
            for name in kernel.inputs
            if ("input", name) not in setting.absent and name not in setting.twice[1:]
        ]

    def _random(self, name):
        return (
            self.numbers.standard_normal(self.kernel.arguments[name].shape).astype(np.float32).astype(float)
        )

    def _run_forward(self, **changed):
        """Its arguments, as it leaves them."""
        arguments = {
            name: np.copy(v) if np.ndim(v) else v for name, v in (self.kernel.arguments | changed).items()
        }
        for name in self.setting.twice:
            arguments[name] = arguments[self.setting.twice[0]]
        bound = [
            Buffer(param.name, value.ctypes.data, param.dtype, 0, len(value)) if np.ndim(value) else value
            for param, value in zip(self.forward.params, arguments.values(), strict=True)
        ]
        run(self.forward, (*self.kernel.grid, 1, 1)[:3], bound)
        return arguments

    def _losses(self, arguments):
        return np.concatenate([seed * arguments[name] for name, seed in self.seeds.items()])

    def _run_backward(self, launch, arguments, dtype, features):
        """What it adds to each gradient, or else the name of a buffer that it should not have changed."""
        kernel, setting = self.kernel, self.setting
        arguments = {
            name: v.astype(dtype) if np.ndim(v) and v.dtype == float else v for name, v in arguments.items()
        }
        seeds = {name: self.seeds[name].astype(dtype) for name in self.seeds}
        earlier = {name: self._random(name) * (np.nan if setting.overwrite else 1) for name in self.wanted}
        gradients = {name: array.astype(dtype) for name, array in earlier.items()}
        for name in setting.twice:
            arguments[name], gradients[name] = arguments[setting.twice[0]], gradients[setting.twice[0]]
        arguments |= {name: None for name in kernel.outputs if setting.without_outputs and name[0] == "y"}
        read = [each for each in (*arguments.values(), *seeds.values()) if np.ndim(each)]
        before = [np.copy(each) for each in read]
        derived = loads_with(kernel.source(), Options(**setting.options)).generated.vjp(
            inputs=kernel.inputs, outputs=kernel.outputs, overwrite=setting.overwrite
        )
        # The CPU runs programs in lockstep, which could hide a race.
        with mock.patch.object(on_cpu, "run", lambda *args, sanitize: run(*args, sanitize=True)):
            given = [*map(seeds.get, kernel.outputs), *map(gradients.get, kernel.inputs)]
            launch(derived, kernel.grid, *arguments.values(), *given)
        for old, new in zip(before, read, strict=True):
            assert np.array_equal(old, new, equal_nan=True), "it wrote to something other than a gradient"
        remarks = "\n".join(derived._code.standing(*derived._variants()).remarks)
        features.add("by formulas" if "differentiate: it computes" in remarks else "on tiles")
        features.update(f"remark: {each}" for each in _REMARKS if each in remarks)
        return {name: gradients[name] - (0 if setting.overwrite else earlier[name]) for name in self.wanted}

    def problem(self, launch, dtype, features):
        """An empty string if every gradient is right."""
        after = self._run_forward()
        if not np.isfinite(losses := self._losses(after)).all():
            return NOT_SMOOTH
        noise, is_smooth = 1 + np.abs(losses).sum(), True
        for name, gradient in self._run_backward(launch, after, dtype, features).items():
            direction, found = self._random(name), []
            derived, size = gradient @ direction, np.linalg.norm(gradient * direction)
            for step in _STEPS:
                ahead, behind = (
                    self._losses(
                        self._run_forward(**{name: self.kernel.arguments[name] + sign * step * direction})
                    )
                    for sign in (1, -1)
                )
                found.append((slopes := (ahead - behind) / (2 * step)).sum())
                slack = _TOLERANCES[dtype] * (np.nan_to_num(size) + np.linalg.norm(slopes) + 1e-3 * noise)
                if abs(found[-1] - derived) <= slack:
                    break
            else:
                # A kink or a jump within a step makes the differences disagree with one another.
                if abs(found[-1] - found[-2]) <= 20 * slack:
                    kind = "a wrong gradient" if np.isfinite(derived) else "a gradient that is not finite"
                    return f"{kind}\nalong a direction of `{name}` it is {derived}, and the differences are {found}"
                is_smooth = False
        return "" if is_smooth else NOT_SMOOTH


def check(seed, launch, dtype="float64"):
    """A kernel that is refused, or cannot be compared, has a notice."""
    started, kernel = time.process_time(), generate(seed)
    setting = Setting.of(seed, kernel)
    features = (
        kernel.features | {name for name, value in setting._asdict().items() if value} | {*setting.options}
    )
    try:
        problem = _Comparison(kernel, setting).problem(launch, dtype, features)
    except Exception as error:
        problem = f"{type(error).__name__}\n{traceback.format_exc(limit=-5)}"
        for each in getattr(error, "diagnostics", ()):
            if each.code is Code.NOT_DIFFERENTIABLE:
                problem = f"{REFUSED}: {re.sub('`.*?`', 'a buffer', each.message)}"
    is_apart = problem.startswith((REFUSED, NOT_SMOOTH))
    outcome = (
        failed(seed, kernel, setting, problem) if problem and not is_apart else Outcome(seed, features, set())
    )
    return outcome._replace(notices=(problem,) * is_apart, seconds=time.process_time() - started)
