import numpy as np
import pytest

from tests.edges import DTYPES, FLOATS, edge_values
from tests.ops.harness import Case, check, exact, mismatch


def assert_holds(array, expected, name):
    assert not mismatch(Case("memory", expected, name), array.ravel())


def random_edges(name, shape, seed=0):
    return np.random.default_rng(seed).choice(edge_values(name), shape)


@pytest.mark.parametrize("name", DTYPES)
def test_loads_and_stores(launch, name):
    source, other, target = (random_edges(name, size, seed) for seed, size in enumerate((16, 16, 96)))
    x, expected, live = exact(source), exact(target), np.arange(16) < 11
    setup = """
        let i = T::arange(0, 16);
        let p = source.add_offsets(i);
        let wild = source.add_offsets(T::where_(i.lt(11), i, i * 100000000));
        T::store(target.add_offsets(i), other, None, &[], None, None);
        T::store(target.add_offsets(31 - i), other, Some(i.lt(11)), &[], Some(CacheModifier::Wb), None);
        T::store(target.add_offsets(32 + 2 * i), other, None, &[], Some(CacheModifier::Cg), None);
        T::store(target.add_offsets(64 + i), other, None, &[], Some(CacheModifier::Cs), None);
        let policy = Some(EvictionPolicy::EvictLast);
        T::store(target.add_offsets(80 + i), other, Some(i.ge(11)), &[], None, policy);
    """
    expected[:16] = expected[32:64:2] = expected[64:80] = exact(other)
    expected[31:20:-1], expected[91:] = exact(other)[:11], exact(other)[11:]
    loads = {
        "T::load(source.add_offsets(15 - i), None, None, &[], None, None, None, true)": x[::-1],
        "T::load(wild, Some(i.lt(11)), None, &[], None, None, None, false)": np.where(live, x, 0),
        "T::load(wild, Some(i.lt(11)), Some(other))": np.where(live, x, exact(other)),
        "T::load(target.add_offsets(15 - i))": exact(other)[::-1],
        **{f"T::load(p, None, None, &[], None, Some(CacheModifier::{c}))": x for c in ("Ca", "Cg", "Cv")},
        **{
            f"T::load(p, None, None, &[], None, None, Some(EvictionPolicy::{policy}))": x
            for policy in ("EvictFirst", "EvictLast", "NoEvict")
        },
    }
    cases = [Case(text, values, name) for text, values in loads.items()]
    check(launch, cases, setup=setup, pointers={"source": source, "target": target}, other=other)
    assert_holds(target, expected, name)


@pytest.mark.parametrize("name", ["f32", "i8"])
def test_a_cache_modifier_goes_with_an_eviction_policy_or_volatile(launch, name):
    source, target = random_edges(name, 16), np.zeros(16, DTYPES[name])
    setup = """
        let i = T::arange(0, 16);
        let policy = Some(EvictionPolicy::EvictFirst);
        T::store(target.add_offsets(i), x, None, &[], Some(CacheModifier::Cs), policy);
    """
    options = "None, None, &[], None, Some(CacheModifier::Cg), Some(EvictionPolicy::EvictLast)"
    cases = [
        Case(f"T::load(target.add_offsets(i), {options}, {flag})", exact(source), name)
        for flag in ("false", "true")
    ]
    check(launch, cases, setup=setup, pointers={"target": target}, x=source)


def test_load_scalar_saturates(launch):
    source = np.array([2.9, -2.9, 3e9, -np.inf, np.nan], np.float32)
    expected = [2, -2, 2**31 - 1, -(2**31), 0]
    cases = [
        Case(f"T::load_scalar_f32_as_i32(source, {i})", value, "i32") for i, value in enumerate(expected)
    ]
    check(launch, cases, pointers={"source": source})


def window(matrix, top, left, block, padding=0):
    padded = np.full((len(matrix) + 64, matrix.shape[1] + 64), padding, matrix.dtype)
    padded[32:-32, 32:-32] = matrix
    return padded[32 + top :, 32 + left :][: block[0], : block[1]]


@pytest.mark.sweep(26)
@pytest.mark.parametrize("columns", [48, 37], ids=["aligned", "ragged"])
@pytest.mark.parametrize("name", DTYPES)
def test_descriptors(launch, name, columns):
    pitch = 64 if columns == 48 else 41
    source, target, tile = (
        random_edges(name, (10, pitch)),
        random_edges(name, (12, pitch), 1),
        random_edges(name, (8, 32), 2),
    )
    x, expected = exact(source)[:, :columns], exact(target)
    expected[4:10, 32:columns] = exact(tile)[:6, : columns - 32]
    padding, fill = ("Nan", np.nan) if name in FLOATS else ("Zero", 0)
    setup = f"""
        let plain = T::make_tensor_descriptor(source, &[10, columns], &[pitch, 1], &[8, 32], None);
        let padding = Some(PaddingOption::{padding});
        let padded = T::make_tensor_descriptor(source, &[10, columns], &[pitch, 1], &[8, 32], padding);
        let turned = T::make_tensor_descriptor(source, &[columns, 10], &[1, pitch], &[4, 4], None);
        let row = T::make_tensor_descriptor(source, &[columns], &[1], &[64], None);
        let cube = T::make_tensor_descriptor(source, &[5, 2, columns], &[2 * pitch, pitch, 1], &[2, 2, 16]);
        let written = T::make_tensor_descriptor(target, &[10, columns], &[pitch, 1], &[8, 32], None);
        T::store_tensor_descriptor(written, &[4, 32], tile);
    """
    loads = {
        "plain, &[0, 0]": window(x, 0, 0, (8, 32)),
        "plain, &[-3, -16]": window(x, -3, -16, (8, 32)),
        "padded, &[6, 32]": window(x, 6, 32, (8, 32), fill),
        "turned, &[3, 7]": window(x.T, 3, 7, (4, 4)),
        "row, &[0]": window(x, 0, 0, (1, 64))[0],
        "cube, &[4, 0, 16]": window(x, 8, 16, (4, 16)).reshape(2, 2, 16),
    }
    cases = [Case(f"T::load_tensor_descriptor({text})", values, name) for text, values in loads.items()]
    sizes = {"columns": np.int32(columns), "pitch": np.int32(pitch)}
    check(launch, cases, setup=setup, pointers={"source": source, "target": target}, tile=tile, **sizes)
    assert_holds(target, expected, name)


@pytest.mark.parametrize("name", ["i8", "u64", "bf16", "f32"])
def test_block_pointers(launch, name):
    source, target, tile = (
        random_edges(name, (6, 12)),
        random_edges(name, (8, 12), 1),
        random_edges(name, (4, 8), 2),
    )
    x, expected = exact(source), exact(target)
    expected[3:6, 5:10] = exact(tile)[:3, :5]
    padding, fill = ("Nan", np.nan) if name in FLOATS else ("Zero", 0)
    setup = """
        let start = T::make_block_ptr(source, &[6, 10], &[12, 1], &[0, 1], &[4, 8], &[1, 0]);
        let mut walked = start;
        for _ in 0..steps { walked = T::advance(walked, &[2, 1]); }
        let corner = T::make_block_ptr(target, &[6, 10], &[12, 1], &[3, 5], &[4, 8], &[0, 1]);
        T::store(corner, tile, None, &[0, 1], None, None);
    """
    loads = {
        "T::load(start, None, None, &[], None)": x[:4, 1:9],
        "T::load(T::advance(start, &[-1, 3]), None, None, &[0], None)": window(x, -1, 4, (4, 8)),
        f"T::load(walked, None, None, &[0, 1], Some(PaddingOption::{padding}))": window(
            x[:, :10], 4, 3, (4, 8), fill
        ),
    }
    cases = [Case(text, values, name) for text, values in loads.items()]
    check(
        launch,
        cases,
        setup=setup,
        pointers={"source": source, "target": target},
        tile=tile,
        steps=np.int32(2),
    )
    assert_holds(target, expected, name)
