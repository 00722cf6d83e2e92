"""Gives a finished kernel's loops attributes, and its launch a limit on registers. None changes its results."""

from tests.fuzz.statements import For, Loop, walk

_MOST_COPIES = 12
"""Of a nest's innermost body, which keeps compiles short."""


def add_attributes(kernel, rng):
    if rng.random() < 0.6:
        return
    if rng.random() < 0.2:
        kernel.max_registers = rng.choice([40, 64, 128, 255])
        kernel.features.add("max_registers")
    copies = {}
    for loop, _, around in walk(kernel.body):
        if isinstance(loop, Loop):
            outside = max((copies.get(each, 1) for each in around), default=1)
            loop.attributes, own = _chosen(loop, _MOST_COPIES // outside, rng)
            copies[loop] = outside * own
            kernel.features.update(f"loop: {each.rstrip('0123456789)')}" for each in loop.attributes)


def _chosen(loop, room, rng):
    """The attributes, and how many copies of the body they make."""
    turns = _constant_turns(loop)
    if turns is not None and turns <= room and rng.random() < 0.6:
        return ("unroll",), max(turns, 1)
    count = rng.choice([count for count in (0, 0, 1, 2, 3, 4) if count < room])
    offered = {f"unroll({count})": count, f"stages({rng.randint(1, 4)})": rng.random() < 0.5}
    offered["warp_specialize"] = rng.random() < 0.2
    return tuple(each for each, is_taken in offered.items() if is_taken), count + 1


def _constant_turns(loop):
    """At most."""
    if not isinstance(loop, For) or not (str(loop.start).isdigit() and str(loop.end).isdigit()):
        return None
    return max(0, int(str(loop.end)) - int(str(loop.start)) + loop.inclusive)
