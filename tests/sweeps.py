"""Chooses the cases of a sweep that `make test` runs."""

from collections import Counter, defaultdict

_NATIVE_RUNS = 2


def sample(cases, count=None):
    """The indices of some cases, each of which is a tuple of parameter values.

    With no count, the sample grows until it has every value of every parameter. Each pick is the case whose
    values have been used least, so the sample is spread out, and the same in every run.
    """
    columns = [[_identity(value) for value in column] for column in zip(*cases, strict=True)]
    rows = [list(enumerate(row)) for row in zip(*columns, strict=True)]
    uses = Counter({value: 0 for row in rows for value in row})
    left, chosen = dict.fromkeys(_scattered(len(rows))), set()
    while left and (len(chosen) < count if count else 0 in uses.values()):
        best = min(left, key=lambda index: _wear([uses[value] for value in rows[index]]))
        uses.update(rows[best])
        chosen.add(best)
        del left[best]
    return chosen


def left_out(items):
    """The cases of sweeps that are not in their test's sample."""
    sweeps = defaultdict(list)
    for item in filter(lambda item: hasattr(item, "callspec"), items):
        if marker := item.get_closest_marker("sweep"):
            sweeps[item.parent, item.originalname, marker.args].append(item)
        elif item.get_closest_marker("gpu_plans") and item.callspec.params.get("launch") == "native":
            # Such a test is about the GPU's plan, and every one of its cases runs that plan on the executor.
            sweeps[item.parent, item.originalname, (_NATIVE_RUNS,)].append(item)
    for (_, _, count), cases in sweeps.items():
        chosen = sample([tuple(case.callspec.params.values()) for case in cases], *count)
        yield from (case for index, case in enumerate(cases) if index not in chosen)


def _wear(uses):
    return -uses.count(0), sum(uses)


def _scattered(count):
    """The numbers below `count` in bit-reversed order, so that ties do not all go to the start of a list."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])


def _identity(value):
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
