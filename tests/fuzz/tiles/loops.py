"""Reductions in loops, whose results and totals have several users."""

from contextlib import ExitStack, contextmanager
from functools import partial

from tests.fuzz.machine import INTEGERS
from tests.fuzz.tiles import reductions as r
from tests.fuzz.tiles import values as v
from tests.fuzz.tiles.chains import Chain, combined, converted, shape_of
from tests.fuzz.tiles.memory import ONCE, Turn, load, store
from tests.fuzz.tiles.program import If

_OWN_FOLD = {"sum": "+", "max": "maximum", "min": "minimum", "xor_sum": "^"}


def condition(k, turn=ONCE):
    """A test that is decided at run time, and most often holds."""
    tests = [lambda: k.argument("flag", int(k.chance(0.85))) > 0]
    if k.programs > 1:
        tests.append(lambda: v.binary("!=", k.pid % 3, 1))
    if turn.index:
        tests += [lambda: v.binary("!=", turn.index % 3, 1), lambda: turn.index > 0]
    return k.rng.choice(tests)()


@contextmanager
def perhaps_under_an_if(k, probability, turn=ONCE, otherwise=None):
    with ExitStack() as stack:
        if k.complicates(probability):
            k.features.add("an if in a loop" if turn.index else "a loop under an if")
            branch = k.add(If(condition(k, turn)))
            if otherwise and k.chance(0.4):
                with k.inside(branch, 1):
                    otherwise()
            stack.enter_context(k.inside(branch))
        yield


@contextmanager
def _one_loop(k, trips):
    kind = k.pick({"for": 10, "constant for": 2, "stepped for": 2, "reversed for": 1, "while": 3})
    k.features.update([f"loop: {kind}"] + ["loop: no trips"] * (trips == 0))
    step = k.rng.choice([2, 16]) if kind == "stepped for" else 1
    end = v.literal(trips) if kind == "constant for" else k.argument("trips", trips * step)
    if k.programs > 1 and k.chance(0.15):
        k.features.add("loop: trips differ among programs")
        end = end - k.pid % 3 * step
    if kind == "while":
        index = k.let("i", 0, mutable=True)
        with k.while_(index < end):
            yield index
            k.assign(index, index + 1)
    else:
        with k.for_(end, {"stepped for": (step,), "reversed for": ("rev",)}.get(kind, ())) as i:
            yield i if step == 1 else v.elementwise(f"({i} / {step})", "i32", lambda at: at // step, i)


@contextmanager
def loop(k):
    trips = k.rng.choice([0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7])
    with perhaps_under_an_if(k, 0.1), _one_loop(k, trips) as index:
        if trips <= 3 and k.complicates(0.15):
            k.features.add("loop: nested")
            inner_trips = k.rng.randint(1, 3)
            with _one_loop(k, inner_trips) as inner:
                yield Turn(index * inner_trips + inner, max(trips, 1) * inner_trips)
        else:
            yield Turn(index, max(trips, 1))


def total(k, dtype, shape, spread=None):
    """A variable for a loop to carry."""
    start = k.pick({"zero": 4, "another number": 3, "loaded": 2})
    k.features.add(f"total starts: {start}")
    if start == "loaded":
        return k.let("total", load(k, dtype, shape, spread=spread), mutable=True)
    return k.let(
        "total", v.full(shape, 0 if start == "zero" else k.rng.choice([1, 2, -3]), dtype), mutable=True
    )


def perhaps_read(k, carried, turn, probability):
    """Gives a carried variable another user within the loop."""
    if k.chance(probability):
        k.features.add("total read in its loop")
        with perhaps_under_an_if(k, 0.2, turn):
            store(k, Chain(k, carried.size, turn).ended(carried) if k.chance(0.25) else carried, turn)


def finish(k, totals):
    k.rng.shuffle(totals)
    for number, carried in enumerate(totals):
        if number and k.chance(0.25):
            k.features.add("total unused after its loop")
        elif k.chance(0.3):
            chain = Chain(k, max(carried.size, 256))
            store(k, chain.ended(chain.rearranged(carried, k.rng.randint(0, 2))))
        else:
            store(k, carried)


def _row_tile(k):
    """Most have rows so long that a thread holds several elements of each."""
    size = 2 ** k.rng.choice([3, 5, 6, 7, 8, 9, 9, 10, 10, 10, 11, 11, 12])
    size = min(size, 1024 * (k.num_warps or 4))
    if size >= 256 and not k.complicates(0.4):
        rows = 2 ** k.rng.randint(1, 4)
        return k.side(rows), k.side(size // rows)
    return tuple(map(k.side, shape_of(k, size, k.rng.choice([1, 2, 2, 3]))))


def write_folds(k):
    k.grid = (k.rng.choice([1, 1, 2, 3, 5]), 1, 1)
    shape, folds = _row_tile(k), []
    for _ in range(k.rng.choice([1, 1, 1, 2, 3])):
        name = k.pick({"sum": 4, "max": 2, "min": 1, "xor_sum": k.dtype in INTEGERS})
        axis = k.rng.choice([None, *range(len(shape))]) if k.complicates(0.5) else len(shape) - 1
        reduction = name, axis, k.complicates(0.15)
        dtype = (
            k.dtype
            if name == "xor_sum" or not k.complicates(0.15)
            else k.rng.choice(["f32", "f64", "i32", "i64"])
        )
        like = r.reduce(name, v.full(shape, 0, dtype), *reduction[1:])
        folds.append((total(k, dtype, like.shape), reduction))
    whole = total(k, k.dtype, shape) if k.chance(0.15) else None
    with loop(k) as turn:
        tile = None
        for carried, (name, axis, keep) in folds:
            if not tile or k.chance(0.4):
                tile = _fresh_tile(k, shape, turn)
            perhaps_read(k, carried, turn, 0.25)
            with perhaps_under_an_if(k, 0.15, turn, partial(k.assign, carried, carried + 1)):
                part = k.let("part", converted(r.reduce(name, tile, axis, keep), carried.dtype))
                k.assign(carried, _folded(k, carried, part, name))
                if k.complicates(0.15):
                    store(k, part, turn)
            perhaps_read(k, carried, turn, 0.12)
            if (keep or axis in (None, 0)) and k.chance(0.3):
                k.features.add("total goes back onto the tile")
                tile = k.let("tile", tile - converted(carried, k.dtype))
        if whole:
            k.assign(whole, whole + tile)
    finish(k, [carried for carried, _ in folds] + [whole] * bool(whole))


def _fresh_tile(k, shape, turn):
    if not k.complicates(0.25):
        tile = load(k, k.dtype, shape, turn, spread=k.rng.choice([None, 3]))
        return k.let("tile", combined(k, tile, tile + 1)) if k.complicates(0.15) else tile
    tile = load(k, k.dtype, shape_of(k, v.full(shape, 0, "i32").size, k.rng.randint(2, 3)), turn)
    return k.let("tile", v.reshape(v.permute(tile, k.rng.sample(range(tile.rank), tile.rank)), shape))


def _folded(k, carried, part, name):
    symbol = _OWN_FOLD[name] if k.chance(0.5) else k.rng.choice(["+", "+", "-", "*", "maximum", "minimum"])
    k.features.add("folded with its own op" if symbol == _OWN_FOLD[name] else "folded with another op")
    if k.complicates(0.1):
        carried = carried * k.rng.choice([2, -1])
    return v.binary(symbol, *([carried, part] if k.chance(0.75) else [part, carried]))


def write_searches(k):
    """A `while` whose condition reduces a tile that the loop carries."""
    k.grid = (k.rng.choice([1, 1, 2, 4]), 1, 1)
    shape, most = _row_tile(k), k.rng.randint(1, 5)
    index = k.let("i", 0, mutable=True)
    tile = k.let("carried", load(k, k.dtype, shape), mutable=True)
    others = [total(k, k.dtype, shape) for _ in range(k.chance(0.3))]
    measure = r.reduce(k.rng.choice(["sum", "max", "min"]), tile, None)
    goes_on = v.binary("!=", v.cast(measure, "i32") % k.rng.choice([3, 5, 7]), 1)
    with perhaps_under_an_if(k, 0.1), k.while_(goes_on & (index < k.argument("most", most))):
        turn = Turn(index, most)
        for other in others:
            k.assign(other, other + (tile if k.chance(0.5) else load(k, k.dtype, shape, turn)))
        perhaps_read(k, tile, turn, 0.15)
        fresh = _fresh_tile(k, shape, turn)
        k.assign(tile, fresh if k.chance(0.7) else tile + fresh)
        k.assign(index, index + 1)
    store(k, index)
    if k.chance(0.35):
        others.append(tile)
    else:
        k.features.add("tile unused after its while")
    finish(k, others)
