"""Times the styles of ten kernels against the best of them, against `-O0`, and against a Python Triton twin.

python -m benchmarks.styles [--only REGEX] [--size round|odd]

With no GPU it checks small launches on the CPU, and times nothing.
"""

import sys

import torch

from benchmarks.ahead import compile_ahead
from benchmarks.style_cases import chosen_on_command_line
from benchmarks.timing import interleaved, markdown_table

MOST_OVER_BEST = 1.1


def timed(case, styles, size):
    """For each style: its microseconds, and those over the best style's, its own at `-O0` and the twin's."""
    values = case.values(size, "cuda")
    launches = {
        (style, on): case.checked_launch(style, values, on) for style in styles for on in (True, False)
    }
    times = interleaved(launches | {"twin": case.checked_launch(None, values)})
    best = min(times[style, True] for style in styles)
    for style in styles:
        ours = times[style, True]
        yield style, ours, ours / best, ours / times[style, False], ours / times["twin"]


def launches_of(chosen):
    each = ((case, style, size) for case, styles, sizes in chosen for style in styles for size in sizes)
    return [case.described(style, size, on) for case, style, size in each for on in (True, False)]


def main():
    chosen = chosen_on_command_line(__doc__)
    if not torch.cuda.device_count():  # `is_available` would start CUDA.
        for case, styles, _ in chosen:
            for style in styles:
                case.checked_launch(style, case.values("small", "cpu"))
        print("there is no GPU to time them on; their small launches are right on the CPU")
        return
    compile_ahead(launches_of(chosen))
    rows, slow = [], []
    for case, styles, sizes in chosen:
        for size in sizes:
            for style, ours, *ratios in timed(case, styles, size):
                rows.append(
                    [f"`{case.name}.{style}`", size, f"{ours:.1f}", *(f"{each:.2f}" for each in ratios)]
                )
                slow += [f"{case.name}.{style} ({size})"] * (ratios[0] > MOST_OVER_BEST)
    print(markdown_table(["Style", "Size", "µs", "/ best style", "/ -O0", "/ Triton"], rows))
    if slow:
        sys.exit(f"over {MOST_OVER_BEST}x the best style: {', '.join(slow)}")


if __name__ == "__main__":
    main()
