"""Times the compiler on kernels of a usual size, and of ten times that. It needs no GPU.

python -m benchmarks.compile_time [NAME ...] [--package] [--rounds N]
"""

import argparse
import gc
import resource
import time
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

from benchmarks.growing_kernels import GROWTHS
from teenyc.backend.triton import compiler, lowering, server
from teenyc.driver import Job
from teenyc.frontend.module import parse_module
from teenyc.ir import expr
from teenyc.passes.race_warning import race_warnings
from teenyc.passes.shared.facts import judge_by_launch

_TIMES = (1, 10)
_PHASES = ("Checking", "Planning", "Triton and ptxas")


def _process_time():
    """The CPU time of this process and of its children, such as ptxas."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class _Stopwatch:
    def __init__(self):
        self.seconds = defaultdict(float)

    @contextmanager
    def timing(self, phase):
        """What a phase inside this one takes is not counted twice."""
        start = _process_time() - sum(self.seconds.values())
        yield
        self.seconds[phase] += _process_time() - sum(self.seconds.values()) - start


def _launch_of(function):
    """Few programs with long rows, for which every loop is worth splitting. The buffers are aligned and apart."""
    leaves = {expr.grid(0): 8, expr.grid(1): 1, expr.grid(2): 1, expr.SM_COUNT: 132}
    for place, name in enumerate((param.name for param in function.params if param.type.is_pointer), 1):
        leaves |= {expr.address(name): place << 36, expr.extent(name): 2**30, expr.before(name): 0}
    return leaves | {expr.arg("n"): 65536, expr.arg("m"): 4096}


def measure(text, package):
    """The seconds that each phase takes, and how many cubins come of it."""
    watch, compile_function = _Stopwatch(), compiler.compile_function

    def timed(*arguments, **settings):
        with watch.timing("Triton and ptxas"):
            return compile_function(*arguments, **settings)

    gc.collect()
    with watch.timing("Checking"):
        module = parse_module(text)
        function = module.instantiate("k", {})
        module.kernel_warnings("k")
        race_warnings(function)
    with watch.timing("Planning"), mock.patch.object(compiler, "compile_function", timed):
        job = Job(function)
        job.contract()
        judges = job.ladder() if package else [judge_by_launch(_launch_of(function))]
        results = [job.compile(judge) for judge in judges]
    assert not any(each.warnings for each in results), "a fallback was timed"
    return watch.seconds, len({binary.image for each in results for binary in each.variant.binaries})


def row(name, package, rounds):
    text_of, usual = GROWTHS[name]
    runs = [[measure(text_of(usual * times), package) for times in _TIMES] for _ in range(rounds)]
    least = [
        [min(seconds[phase] for seconds, _ in of_one_size) for phase in _PHASES]
        for of_one_size in zip(*runs, strict=True)
    ]
    small, large = ([*each, sum(each)] for each in least)
    cells = [f"{1000 * a:.0f} → {1000 * b:.0f} ({b / a:.1f}x)" for a, b in zip(small, large, strict=True)]
    cubins = " → ".join(str(count) for _, count in runs[0])
    return [name.replace("_", " "), " → ".join(str(usual * times) for times in _TIMES), *cells, cubins]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(GROWTHS)}; all by default")
    parser.add_argument(
        "--package", action="store_true", help="compile a package's ladder, and not one launch"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in GROWTHS]:
        parser.error(f"no kernel is called {', '.join(unknown)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    # Triton runs in this process, where its time can be read. Its server's children are not ours.
    def ask(request, seconds):
        return server.Answer(lowering.lower(request), "")

    with mock.patch.multiple(server, ask=ask, start=lambda: None):
        measure(GROWTHS["statements"].source(1), package=False)  # Loads the grammar, and warms Triton up.
        header = ["Kernel", "Size", *_PHASES, "In all", "Cubins"]
        for cells in (header, ["---"] * len(header)):
            print(f"| {' | '.join(cells)} |")
        for name in args.names or GROWTHS:
            print(f"| {' | '.join(row(name, args.package, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
