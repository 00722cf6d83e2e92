import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.edges import edge_values
from tests.ops.harness import Case, check

OFFSETS = edge_values("i32")
DRAWS = [(0, 10), (123456789, 10), (2**32 - 5, 7)]


def philox(counter, key, rounds):
    """Philox 4x32, as Salmon et al. define it."""
    for _ in range(rounds):
        (high0, low0), (high2, low2) = (
            divmod(0xD2511F53 * counter[0], 2**32),
            divmod(0xCD9E8D57 * counter[2], 2**32),
        )
        counter = [high2 ^ counter[1] ^ key[0], low2, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_the_reference_gives_random123s_known_answers():
    assert philox([0] * 4, [0] * 2, 10) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2, 10) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize(("seed", "rounds"), DRAWS)
def test_random_bits_are_philox(launch, seed, rounds):
    streams = np.transpose(
        [philox([offset % 2**32, 0, 0, 0], [seed, 0], rounds) for offset in OFFSETS.tolist()]
    )
    cases = [Case(f"T::randint4x(seed, offsets, {rounds}).{i}", streams[i], "i32") for i in range(4)]
    cases.append(Case(f"T::randint(seed, offsets, {rounds})", streams[0], "i32"))
    check(launch, cases, seed=np.uint32(seed), offsets=OFFSETS)


@pytest.fixture(scope="module")
def tritons_numbers():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("Triton's interpreter needs torch")
    # A process chooses between Triton's interpreter and its compiler once, when it imports Triton.
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("triton_random.py")],
        input=json.dumps([[OFFSETS.tolist(), *draw] for draw in DRAWS]),
        env=os.environ | {"TRITON_INTERPRET": "1"},
        text=True,
    )
    return dict(zip(DRAWS, json.loads(output), strict=True))


@pytest.mark.parametrize(("seed", "rounds"), DRAWS)
def test_random_numbers_are_tritons(launch, tritons_numbers, seed, rounds):
    *streams, uniform, normal = tritons_numbers[seed, rounds]
    cases = [
        *(Case(f"T::randint4x(seed, offsets, {rounds}).{i}", streams[i], "i32") for i in range(4)),
        Case(f"T::rand(seed, offsets, {rounds})", uniform, "f32"),
        Case(f"T::randn(seed, offsets, {rounds})", normal, "f32", 16, scale=1),
    ]
    check(launch, cases, seed=np.uint32(seed), offsets=OFFSETS)
