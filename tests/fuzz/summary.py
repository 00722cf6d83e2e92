"""Counts a run's outcomes, and prints them."""

import time
from collections import Counter, defaultdict

from tests.fuzz.generate import family_of

_SECONDS_BETWEEN_REPORTS = 30
_FAILURES_SHOWN_AT_ONCE = 10
_SEEDS_SHOWN = 12


class Summary:
    def __init__(self, seeds, folder, family_of=family_of):
        self.family_of = family_of
        self.positions, self.folder = {seed: position for position, seed in enumerate(seeds, 1)}, folder
        self.features, self.passes, self.seconds, self.tried = Counter(), Counter(), Counter(), Counter()
        self.failures, self.notices = defaultdict(list), defaultdict(list)
        self.started = self.reported = time.monotonic()

    @property
    def failed(self):
        return sum(map(len, self.failures.values()))

    def add(self, outcome):
        family = self.family_of(outcome.seed)
        self.tried[family] += 1
        self.seconds[family] += outcome.seconds
        self.features.update(outcome.features)
        self.passes.update(outcome.passes)
        for notice in outcome.notices:
            self.notices[notice].append(outcome.seed)
        if outcome.failure:
            self.failures[f"{outcome.kind}, in {family}"].append(outcome.seed)
            self.folder.mkdir(parents=True, exist_ok=True)
            (path := self.folder / f"{outcome.seed}.rs").write_text(outcome.failure)
            if self.failed <= _FAILURES_SHOWN_AT_ONCE:
                print(f"{path}: {outcome.kind}", flush=True)
        if (now := time.monotonic()) - self.reported >= _SECONDS_BETWEEN_REPORTS:
            self.reported = now
            print(
                f"{now - self.started:.0f} s: {self.tried.total()} kernels, {self.failed} failed", flush=True
            )

    def print_coverage(self):
        for title, counts in ("Kernels with each feature", self.features), ("Passes that fired", self.passes):
            print(f"\n{title}")
            for name, count in sorted(counts.items()):
                print(f"{count:8}  {name}")

    def print(self, verdict):
        families = [
            f"{name} {count} ({self.seconds[name] / count:.2f} s)" for name, count in self.tried.items()
        ]
        print(f"\nFamilies, and the time for one kernel: {', '.join(sorted(families))}")
        for title, groups in ("Warnings and fallbacks", self.notices), ("Failures", self.failures):
            if groups:
                print(f"\n{title}")
            for name, seeds in sorted(groups.items()):
                shown = " ".join(map(str, sorted(seeds)[:_SEEDS_SHOWN])) + " ..." * (
                    len(seeds) > _SEEDS_SHOWN
                )
                print(f"{len(seeds):6}  {name}; first at kernel {self.positions[min(seeds)]}; seeds {shown}")
        if self.notices:
            self.folder.mkdir(parents=True, exist_ok=True)
            lines = [f"{name}: {sorted(seeds)}\n" for name, seeds in sorted(self.notices.items())]
            (self.folder / "warnings.txt").write_text("".join(lines))
        total, elapsed = self.tried.total(), time.monotonic() - self.started
        print(f"\n{total - self.failed} of {total} kernels {verdict}, in {elapsed:.0f} s")
