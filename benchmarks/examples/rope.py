"""A rotary embedding that is written with slices."""

import torch

from benchmarks.examples.comparison import BANDWIDTH, Case, Comparison, example


def rope(make, tokens, heads, head, context=8192):
    x, y = make.normal(tokens, heads, head), make.empty(tokens, heads, head)
    turns = torch.outer(torch.arange(context), 500000 ** -(torch.arange(0, head, 2) / head)).to(make.device)
    angles, positions = torch.cat([turns.cos(), turns.sin()], 1), make.below(context, tokens)

    def ours(**options):
        return lambda: example("rope", **options).rope(x, positions, angles, y, tokens, heads, HEAD=head)

    def expected():
        (low, high), (cos, sin) = x.double().chunk(2, -1), angles[positions, None].double().chunk(2, -1)
        return [torch.cat([low * cos - high * sin, high * cos + low * sin], -1)]

    runs = {"teenyc": ours(), "`-O0`": ours(optimize=False)}
    return Comparison(runs, (y,), expected, {BANDWIDTH: 0.8}, moved_bytes=x.nbytes + y.nbytes)


CASES = {
    f"rope_{head}": Case(rope, {"tokens": (5, 16384), "heads": (20, 40), "head": (head, head)})
    for head in (128, 80)
}
