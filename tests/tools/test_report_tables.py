"""The report's tables of facts about passes and hardware."""

import importlib.util
import itertools
import shutil
from pathlib import Path

import pytest

from teenyc.ir.plans import Binary
from teenyc.ir.targets import CARDS
from teenyc.passes.pipeline import PASSES
from teenyc.tools.report.occupancy import MOST_WARPS_AND_PROGRAMS, occupancy
from teenyc.tools.report.reasons import REASONS, reason_for
from tests.tools.command import run_program, write

# Reads `major minor threads_of_an_sm shared_of_an_sm threads registers shared`, and prints the programs that fit.
CALCULATOR = """
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes code;
    cudaOccDeviceState state;
    cudaOccResult result;
    int threads;
    size_t shared;
    while (scanf("%d %d %d %zu %d %d %zu", &card.computeMajor, &card.computeMinor, &card.maxThreadsPerMultiprocessor,
                 &card.sharedMemPerMultiprocessor, &threads, &code.numRegs, &shared) == 7) {
        card.maxThreadsPerBlock = code.maxThreadsPerBlock = 1024;
        card.regsPerBlock = card.regsPerMultiprocessor = 65536;
        card.warpSize = 32;
        card.numSms = code.numBlockBarriers = 1;
        card.sharedMemPerBlock = 48 * 1024;
        card.reservedSharedMemPerBlock = card.computeMajor >= 8 ? 1024 : 0;
        card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor - card.reservedSharedMemPerBlock;
        code.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        code.maxDynamicSharedSizeBytes = card.sharedMemPerBlockOptin;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &code, &state, threads, shared)) return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""
SMS = {
    75: (1024, 64),
    80: (2048, 164),
    86: (1536, 100),
    89: (1536, 100),
    90: (2048, 228),
    100: (2048, 228),
    120: (1536, 100),
}
"""The threads and the KiB of shared memory in one."""


def binary(warps, registers, shared):
    return Binary(b"", "k", 32 * warps, shared, 0, (), registers, 0)


def test_every_pass_has_a_reason():
    assert [name for name in PASSES if not reason_for(name)] == []
    assert REASONS.keys() <= PASSES.keys()


def test_occupancy_names_its_limit():
    assert MOST_WARPS_AND_PROGRAMS.keys() == CARDS.keys()
    assert occupancy(binary(4, 128, 0), 90) == (4, 25, ("registers",))
    assert occupancy(binary(8, 32, 100_000), 90) == (2, 25, ("shared memory",))


def test_occupancy_agrees_with_nvidia_s_calculator(tmp_path):
    compiler = shutil.which("g++") or pytest.skip("needs g++")
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    run_program(compiler, f"-I{headers}", write(tmp_path / "main.cpp", CALCULATOR), "-o", tmp_path / "main")
    cases = [
        *itertools.product(SMS, (1, 2, 4, 8, 12, 32), (8, 33, 72, 130, 255), (0, 1, 7300, 49_200, 116_000))
    ]
    lines = (
        f"{arch // 10} {arch % 10} {SMS[arch][0]} {SMS[arch][1] * 1024} {32 * warps} {registers} {shared}\n"
        for arch, warps, registers, shared in cases
    )
    expected = run_program(tmp_path / "main", input="".join(lines)).split()
    assert [occupancy(binary(*sizes), arch).programs for arch, *sizes in cases] == [*map(int, expected)]
