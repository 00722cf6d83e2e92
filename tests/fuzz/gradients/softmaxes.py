"""Softmaxes, log-sum-exps and attention. Half are near misses, in which the maximum does not cancel."""

import math
from contextlib import nullcontext

from tests.fuzz.gradients.kernel import cdiv

_MISSES = [
    "the total is not rescaled", "the weighted total is not rescaled", "the old maximum is subtracted",
    "nothing is rescaled, under the old maximum", "an epsilon", "the maximum is not added back",
    "the maximum is added twice", "another scale", "each trip is stored", "the wrong axis", "a guard on each lane",
    "a guard on a part of the total", "a small multiple of the maximum", "a weight that is squared",
]  # fmt: skip


class _Softmax:
    def __init__(self, k):
        self.k, self.miss = k, k.pick("near miss", _MISSES) if k.chance(0.5) else None
        self.style = k.pick(
            "softmax", ["two passes", "online", "online", "lanewise", "by each tile's maximum"]
        )
        self.m, self.n, self.block = k.size(1, 3, 8, 10), k.size(1, 4, 7, 13, 18), k.choice([4, 8])
        self.height = self.block if self.miss == "the wrong axis" else k.choice([1, 2, self.block])
        self.width = self.block if self.style == "lanewise" else 1
        (program,) = k.programs(cdiv(self.m, self.height))
        self.i = k.let(f"({program} * {self.height} + T::arange(0, {self.height}))[(.., None)]", "i")
        self.rows = f"{self.i} < {self.m}"
        self.attends = self.style != "lanewise" and k.chance(0.35, "attention")
        self.is_causal = self.style != "by each tile's maximum" and k.chance(0.25, "a causal mask")
        self.head = k.let("T::arange(0, 4)", "d")
        if self.attends:
            self.queries = k.load(k.input(self.m, 4).at(self.i, self.head), self.rows)
        self.x = k.input(self.n, 4) if self.attends else k.input(self.m, self.n)
        self.values = k.input(self.n, 4) if self.attends else k.input(self.n)
        self.power, self.scale = k.choice(["exp", "exp", "exp2"]), self._scale()
        self.is_guarded = self.style == "lanewise" or k.chance(0.3, "a guard against minus infinity")

    def _scale(self):
        k = self.k
        kind = k.pick("scale", ["none", "none", "constant", "argument", "learned"])
        if kind == "learned":
            return k.let(f"T::sigmoid({k.load(k.input().at())}) + 0.5")
        return k.argument("scale", 0.625) if kind == "argument" else "1.375" if kind == "constant" else None

    def exp(self, value, shift):
        gap = f"{value} - {shift}"
        if self.scale:
            gap = self.k.choice(
                [f"({gap}) * {self.scale}", f"{value} * {self.scale} - {shift} * {self.scale}"]
            )
        return self.k.let(f"T::{self.power}({gap})", "e")

    def guarded(self, top):
        return self.k.let(f"T::where_({top} == D::NEG_INFINITY, 0.0, {top})") if self.is_guarded else top

    def strips(self, first=None, last=None):
        """Opens each of one or more loops in turn, and gives its columns."""
        k, block = self.k, self.block
        form = k.pick("loop", ["for"] * 4 + ["while", "chained", "nested"])
        if form == "while":
            start = k.let("0", "start", mutable=True)
            with k.block(f"while {start} < {self.n}"):
                yield k.let(f"{start} + T::arange(0, {block})", "j")
                k.line(f"{start} += {block};")
        elif form == "nested":
            with (
                k.block(f"for outer in (0..{self.n}).step_by({2 * block})"),
                k.block(f"for start in (outer..{self.n}.min(outer + {2 * block})).step_by({block})"),
            ):
                yield k.let(f"start + T::arange(0, {block})", "j")
        else:
            for first, last in [(0, block), (block, self.n)] if form == "chained" else [(0, self.n)]:
                with k.block(f"for start in ({first}..{last}).step_by({block})"):
                    yield k.let(f"start + T::arange(0, {block})", "j")

    def scores(self, j):
        k, columns = self.k, f"{j} < {self.n}"
        if self.attends:
            keys = k.load(self.x.at(j, f"{self.head}[(.., None)]"), columns)
            value = k.let(f"T::dot::<D, D>({self.queries}, {keys}) * 0.5")
        else:
            value = k.load(self.x.at(self.i, j), self.rows, columns)
        seen = f"({columns}) & ({j} <= {self.i})" if self.is_causal else columns
        return k.let(f"T::where_({seen}, {value}, D::NEG_INFINITY)", "s")

    def reduced(self, kind, value):
        return value if self.style == "lanewise" else f"T::{kind}({value}, Some(1), true)"

    def weighted(self, weights, j):
        k, columns = self.k, f"{j} < {self.n}"
        if self.miss == "a weight that is squared":
            weights = k.let(f"{weights} * {weights}")
        if self.attends:
            tile = k.load(self.values.at(f"{j}[(.., None)]", self.head), f"{j}[(.., None)] < {self.n}")
            return f"T::dot::<D, D>({weights}, {tile})"
        return self.reduced("sum", f"{weights} * {k.load(self.values.at(j), columns)}")

    def totals(self):
        """The maximum, the sum of the weights, and the weighted sum."""
        k, miss, shape = self.k, self.miss or "", (self.height, self.width)
        start = k.pick("first maximum", ["D::NEG_INFINITY"] * 3 + ["-3.0", "a sink"])
        start = "0.25" if "old maximum" in miss else k.load(k.input().at()) if start == "a sink" else start
        top = k.let(f"{k.zeros(*shape)} + {start}", "top", mutable=True)
        total = k.let(
            k.zeros(*shape, value="1.0" if "::" not in start and k.chance(0.5) else "0.0"), "l", True
        )
        acc = k.let(k.zeros(self.height, 4 if self.attends else self.width), "acc", mutable=True)
        for j in self.strips() if self.style == "two passes" else ():
            k.line(f"{top} = T::maximum({top}, {self.reduced('max', self.scores(j))});")
        for j in self.strips():
            scores = self.scores(j)
            own = k.let(self.reduced("max", scores))
            higher = top if self.style == "two passes" else k.let(f"T::maximum({top}, {own})")
            shift = self.guarded(higher)
            if miss == "a guard on each lane":
                gap = k.let(f"{scores} - {shift}")
                scores = k.let(f"T::where_({gap} == D::NEG_INFINITY, -2.0, {gap}) + {shift}")
            subtracted = top if "old maximum" in miss else f"T::trans({shift})" if "axis" in miss else shift
            if self.style == "by each tile's maximum":
                weights = k.let(f"{self.exp(scores, own)} * {self.exp(own, subtracted)}")
            else:
                weights = self.exp(scores, f"({subtracted} * 0.5)" if miss == "another scale" else subtracted)
            if miss == "a guard on a part of the total":
                weights = k.let(f"T::where_({self.i} % 2 == 0, {weights}, 0.0)")
            if miss == "each trip is stored":
                k.store(k.output(self.m, self.n).at(self.i, j), weights, self.rows, f"{j} < {self.n}")
            is_steady = self.style == "two passes" or miss.startswith("nothing")
            fade = "" if is_steady else f" * {self.exp(top, shift)}"
            k.line(
                f"{total} = {total}{'' if miss.startswith('the total') else fade} + {self.reduced('sum', weights)};"
            )
            k.line(
                f"{acc} = {acc}{'' if miss.startswith('the weighted') else fade} + {self.weighted(weights, j)};"
            )
            k.line(f"{top} = {higher};")
        if self.style == "lanewise":
            highest = k.let(f"T::max({top}, Some(1), true)")
            fade = self.exp(top, highest)
            return highest, *(k.let(f"T::sum({each} * {fade}, Some(1), true)") for each in (total, acc))
        return top, total, acc

    def write(self):
        k, (top, total, acc) = self.k, self.totals()
        if self.miss == "an epsilon":
            total = k.let(f"{total} + 0.125")
        if self.miss == "a guard on a part of the total" or k.chance(0.2, "a guard against an empty total"):
            total = k.let(f"T::where_({total} == 0.0, 1.0, {total})")
        for result in k.rng.sample(["log-sum-exp", "mean", "probabilities"], k.randint(1, 2)):
            k.features.add(result)
            if result == "mean":
                at = self.head if self.attends else 0
                k.store(
                    k.output(self.m, 4).at(self.i, at), k.mix(k.let(f"{acc} / {total}"), plain=0.7), self.rows
                )
            elif result == "probabilities":
                y = k.output(self.m, self.n)
                for j in self.strips():
                    weights = self.exp(self.scores(j), top)
                    k.store(y.at(self.i, j), f"{weights} / {total}", self.rows, f"{j} < {self.n}")
            else:
                value = self._log_sum_exp(top, total)
                if not self.attends and k.chance(0.4, "cross-entropy"):
                    value += f" - {k.picked(self.x, self.m, self.n, self.i)}"
                k.store(k.output(self.m).at(self.i), value, self.rows)

    def _log_sum_exp(self, top, total):
        times = {"the maximum is not added back": 0, "the maximum is added twice": 2}.get(self.miss, 1)
        times += 1e-3 * (self.miss == "a small multiple of the maximum")
        log = "log2" if self.power == "exp2" and self.k.chance(0.5) else "log"
        times *= math.log(2) if (self.power, log) == ("exp2", "log") else 1
        back = " * ".join([top, *[self.scale] * bool(self.scale), *[repr(float(times))] * (times != 1)])
        return f"T::{log}({total}) + {back}" if times else f"T::{log}({total})"


def softmaxes(k):
    _Softmax(k).write()


def attention(k):
    """In its usual form, whose backward pass reads the stored results. In some twists it must not."""
    twists = ["fewer statistics", "fewer results", "a scaled result", "a scaled statistic", "a third result"]
    twists += [
        "stored twice",
        "stored in a branch",
        "added",
        "a guarded total",
        "descriptors",
        "only the maximum",
    ]
    twist = k.pick("twist", twists) if k.chance(0.6) else None
    heads, m, n, depth = k.size(1, 2), k.size(3, 8, 13), k.size(2, 8, 19), k.size(4, 3)
    block, head = k.programs(cdiv(m, 8), heads.value)
    k.line(f"if {head} >= {heads} {{ return; }}")
    q, keys, values = (k.input(heads, size, depth) for size in (m, n, n))
    k.line(f"let (i, d) = ({block} * 8 + T::arange(0, 8), T::arange(0, 4)); let live = i < {m};")
    tile = ["live[(.., None)]", f"d[(None, ..)] < {depth}"]
    queries = k.load(q.at(head, "i[(.., None)]", "d[(None, ..)]"), *tile)
    k.line(f"let (mut top, mut total) = ({k.zeros(8, value='D::NEG_INFINITY')}, {k.zeros(8)});")
    k.line(f"let mut acc = {k.zeros(8, 4)};")
    power, log = k.choice([("exp", "log"), ("exp2", "log2")])
    seen = f"(j < {n}) & (j <= i[(.., None)])" if k.chance(0.4, "a causal mask") else f"j < {n}"
    for first, last in k.choice([[(0, n)], [(0, 8), (8, n)]]):
        with k.block(f"for start in ({first}..{last}).step_by(8)"):
            k.line("let j = start + T::arange(0, 8);")
            at, inside = (head, "j[(.., None)]", "d[(None, ..)]"), [f"j[(.., None)] < {n}", tile[1]]
            scores = f"T::dot::<D, D>({queries}, T::trans({k.load(keys.at(*at), *inside)})) * 0.5"
            k.line(f"let s = T::where_({seen}, {scores}, D::NEG_INFINITY);")
            k.line("let higher = T::maximum(top, T::max(s, Some(1)));")
            k.line(f"let (p, fade) = (T::{power}(s - higher[(.., None)]), T::{power}(top - higher));")
            k.line(
                f"acc = T::dot::<D, D>(p, {k.load(values.at(*at), *inside)}, Some(acc * fade[(.., None)]));"
            )
            k.line("(top, total) = (higher, total * fade + T::sum(p, Some(1)));")
    if twist == "a guarded total":
        k.line("let total = T::where_(total == 0.0, 1.0, total);")
    y, lse = k.output(heads, m, depth), k.output(heads, m) if k.chance(0.5) else k.tensor("z", [heads, m])
    result = k.let("acc / total[(.., None)]" + " * 1.5" * (twist == "a scaled result"))
    statistic = {"a scaled statistic": f"top + T::{log}(total * 2.0)", "only the maximum": "top"}
    statistic = k.let(statistic.get(twist, f"top + T::{log}(total)"))
    with k.block(f"if {head} == 0") if twist == "stored in a branch" else nullcontext():
        k.store(lse.at(head, "i"), statistic, "live", twist == "fewer statistics" and "i % 2 == 0")
    if twist == "descriptors":
        view = f"T::make_tensor_descriptor({y.at(head, 0, 0)}, &[{m}, {depth}], &[{', '.join(y.strides[1:])}], &[8, 4])"
        k.line(f"T::store_tensor_descriptor({view}, &[{block} * 8, 0], {result});")
    else:
        tile += ["i[(.., None)] > 1"] * (twist == "fewer results")
        k.store(y.at(head, "i[(.., None)]", "d[(None, ..)]"), result, *tile, adds=twist == "added")
    if twist == "stored twice":
        k.store(k.choice([y.at(head, "i", 0), lse.at(head, "i")]), "0.5", "live", "i % 3 == 0")
    if twist == "a third result":
        k.store(k.output(heads, m).at(head, "i"), k.choice(["total", f"T::sum({result}, Some(1))"]), "live")
