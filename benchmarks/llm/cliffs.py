"""Compiles the cases for an H100, and shows where one is plainly slower than at `-O0` or than its twin. Needs no GPU.

python -m benchmarks.llm.cliffs [--only REGEX] [--kernels FOLDER]

The cells are those of `benchmarks.cliffs`.
"""

import sys

from benchmarks.cliffs import Row, cliffs_of, kernel_profile, twin_profile
from benchmarks.llm import twins
from benchmarks.llm.cases import CASES
from benchmarks.llm.running import chosen_on_command_line, kernel_of
from benchmarks.timing import markdown_table


def compared(name, source):
    """A row for each launch of the case, at its full size."""
    for kernel, grid, arguments, settings in CASES[name].work("full", "meta").launches:
        twin = getattr(twins, kernel)
        theirs = (
            dict(zip(twin.arg_names, twins.with_descriptors(kernel, arguments, settings), strict=False))
            | settings
        )
        optimised, plain = (
            kernel_profile(kernel_of(source, kernel, on), grid, arguments, settings) for on in (True, False)
        )
        peers = {"-O0": plain, "the twin": twin_profile(twin, grid, theirs)}
        yield Row(kernel, optimised, *peers.values(), cliffs_of(optimised, peers))


def main():
    table = [
        [f"`{name}`", f"`{kernel}`", *profiles, "; ".join(cliffs)]
        for name, source in chosen_on_command_line(__doc__).items()
        for kernel, *profiles, cliffs in compared(name, source)
    ]
    print(markdown_table(["Case", "Kernel", "teenyc", "-O0", "Triton", "Cliffs"], table))
    sys.exit(any(line[-1] for line in table))


if __name__ == "__main__":
    main()
