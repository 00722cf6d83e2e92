"""Run as a script, with TRITON_INTERPRET=1: prints Triton's own random numbers as JSON."""

import json
import sys

import torch
import triton
import triton.language as tl


@triton.jit
def draw(offsets, bits, floats, seed, ROUNDS: tl.constexpr):
    lane = tl.arange(0, 16)
    counter = tl.load(offsets + lane)
    streams = tl.randint4x(seed, counter, ROUNDS)
    for stream in tl.static_range(4):
        tl.store(bits + 16 * stream + lane, streams[stream].to(tl.int32, bitcast=True))
    tl.store(floats + lane, tl.rand(seed, counter, ROUNDS))
    tl.store(floats + 16 + lane, tl.randn(seed, counter, ROUNDS))


def drawn(offsets, seed, rounds):
    bits, floats = torch.zeros(4, 16, dtype=torch.int32), torch.zeros(2, 16)
    draw[(1,)](torch.tensor(offsets, dtype=torch.int32), bits, floats, seed, rounds)
    return bits.tolist() + floats.tolist()


if __name__ == "__main__":
    print(json.dumps([drawn(*request) for request in json.load(sys.stdin)]))
