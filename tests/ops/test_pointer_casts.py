"""`p.cast::<E>()`, on every device."""

import numpy as np
import pytest

from teenyc import KernelFault
from tests.devices import launch_on_gpu
from tests.ops.test_lists import CHECKED, aligned, kernel_of

WORDS = "x: T::Pointer<u8>, out: T::Pointer<u32>, at: i32"
READS = {
    "scalar": "(x + at).cast::<u32>() + T::arange(0, 4)",
    "tensor": "(x + at + 4 * T::arange(0, 4)).cast::<u32>()",
}


def reader(form, **options):
    return kernel_of(WORDS, f"T::store(out + T::arange(0, 4), T::load({READS[form]}));", **options)


def counting(count, skew=0):
    x = aligned(count, np.uint8, skew)
    x[:] = np.arange(count)
    return x


@pytest.mark.parametrize("form", READS)
@pytest.mark.parametrize(("skew", "at"), [(0, 8), (1, 3)])
def test_bytes_are_read_as_words(launch, form, skew, at):
    x, out = counting(at + 16, skew), np.zeros(4, np.uint32)
    launch(reader(form), 1, x, out, at)
    np.testing.assert_array_equal(out, x[at:].copy().view(np.uint32))


@pytest.mark.parametrize("size", [512, 96])
def test_consecutive_words_give_bytes_that_are_not(launch, size):
    kernel = kernel_of(
        "xs: &[T::Pointer<u32>], out: T::Pointer<u8>",
        f"let at = T::arange(0, {size}); let seconds = (xs[1] + at).cast::<u8>() + 1;"
        f"T::store(T::reshape(out + at, &[2, {size // 2}]), T::load(T::reshape(seconds, &[2, {size // 2}])));",
    )
    x, out = counting(4 * size), aligned(size, np.uint8)
    launch(kernel, 1, [None, x.view(np.uint32)], out)
    np.testing.assert_array_equal(out, x[1::4])


def test_accesses_of_two_widths_keep_their_order(launch):
    kernel = kernel_of(
        "x: T::Pointer<u32>, out: T::Pointer<u32>",
        "let at = T::arange(0, 256); T::store(x + at, at.cast::<u32>());"
        "T::store(x.cast::<u8>() + 512 + at, 255u8); T::store(out + at, T::load(x + at));"
        "T::store(x + at, T::load(x.cast::<u16>() + at).cast::<u32>());",
    )
    x, out, expected = aligned(256, np.uint32), aligned(256, np.uint32), np.arange(256, dtype=np.uint32)
    expected.view(np.uint8)[512:768] = 255
    launch(kernel, 1, x, out)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(x, expected.view(np.uint16)[:256])


def test_a_float_s_bits_take_an_integer_atomic(launch):
    kernel = kernel_of(
        "x: T::Pointer<f32>",
        "T::atomic_xor(x.cast::<u32>() + T::program_id(Axis::X), 0x8000_0000);",
        verify=True,
    )
    x = np.array([1, -2, 3], np.float32)
    launch(kernel, 2, x)
    assert x.tolist() == [-1, 2, 3]


@pytest.mark.parametrize("form", READS)
@pytest.mark.parametrize("options", CHECKED, ids=str)
def test_a_word_must_be_aligned_and_wholly_inside(form, options):
    kernel, out = reader(form, **options), np.zeros(4, np.uint32)
    with pytest.raises(KernelFault, match="misaligned load in `x as u32`"):
        kernel[1](counting(32), out, 2)
    with pytest.raises(KernelFault, match="element 4 of `x as u32`, whose elements are 0 to 3"):
        kernel[1](counting(19), out, 4)
    with pytest.raises(KernelFault, match="element 0 of `x as u32`, whose elements are 1 to 7"):
        kernel[1](counting(32, skew=1), out, -1)


def test_a_masked_lane_may_be_misaligned(launch):
    kernel = kernel_of(
        WORDS,
        "let i = T::arange(0, 8); T::store(out + i, T::load((x + i).cast::<u32>(), Some(i % 4 == at)));",
    )
    x, out = counting(8), np.ones(8, np.uint32)
    launch(kernel, 1, x, out, 0)
    assert out.tolist() == [0x03020100, 0, 0, 0, 0x07060504, 0, 0, 0]


def test_the_sanitizer_compares_bytes():
    kernel = kernel_of(
        "x: T::Pointer<u32>, at: i32",
        "let i = T::program_id(Axis::X); if i < 4 { T::store(x.cast::<u8>() + i, 1u8); }"
        "else { T::store(x + at, 2u32); }",
        sanitize=True,
    )
    kernel[5](x := np.zeros(2, np.uint32), 1)
    assert x.tolist() == [0x01010101, 2]
    with pytest.raises(KernelFault, match="race"):
        kernel[5](x, 0)


@pytest.mark.gpu
def test_the_gpu_sanitizer_finds_the_same_faults():
    kernel, out = reader("tensor", sanitize=True), np.zeros(4, np.uint32)
    launch_on_gpu(kernel, 1, counting(20), out, 4)
    with pytest.raises(KernelFault, match="misaligned load of u32 in `x`"):
        launch_on_gpu(kernel, 1, counting(32), out, 2)
    with pytest.raises(KernelFault, match="element 4 of `x`"):
        launch_on_gpu(kernel, 1, counting(19), out, 4)
