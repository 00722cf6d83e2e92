"""The layers as native code. `TEENYC_CPU=native pytest tests/nn` runs the rest of their tests that way too."""

import pytest
import torch

from teenyc.nn import kernels
from teenyc.runtime.library import Library
from tests.devices import on_cpu
from tests.nn import test_buffers, test_layers


@pytest.fixture(autouse=True, scope="module")
def natively():
    libraries = [each for each in vars(kernels).values() if isinstance(each, Library)]
    before = {(kernel := getattr(each, name)): kernel._code.cpu for each in libraries for name in dir(each)}
    for kernel in before:
        on_cpu(kernel, "native")
    yield
    for kernel, cpu in before.items():
        on_cpu(kernel, cpu)


def test_the_mlp_and_its_gradients():
    test_layers.test_mlp("cpu", torch.float32, "tanh")
    assert any(each.binaries and each.binaries[0].is_native for each in kernels.products.matmul._variants())


def test_on_buffers():
    test_buffers.test_forward("cpu", torch.float32)
