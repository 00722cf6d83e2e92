"""Loops in which the programs along one grid axis read the same blocks, though not all of them read each block."""

from contextlib import ExitStack

from tests.fuzz.gradients.kernel import cdiv


class _SharedLoops:
    def __init__(self, k):
        self.k, self.height, self.block = k, k.choice([1, 2, 4, 4, 6, 8]), k.choice([2, 4, 4, 3])
        self.m, self.n, self.heads = k.size(3, 9, 14), k.size(1, 5, 8, 13), k.size(1, 2, 3)
        if self.height == 1 and k.chance(0.3, "more programs than one window"):
            self.m = k.size(131)
        counts, order = [cdiv(self.m, self.height), self.heads.value], k.choice([1, 1, -1])
        self.program, self.head = k.programs(*counts[::order])[::order]
        k.line(f"if {self.head} >= {self.heads} {{ return; }}")
        if k.chance(0.3, "reversed programs"):
            self.program = k.let(f"T::num_programs(Axis::{'XY'[order < 0]}) - 1 - {self.program}", "p")
        self.first = k.let(f"{self.program} * {self.height}", "first")
        self.i = k.let(f"({self.first} + T::arange(0, {self.height}))[(.., None)]", "i")
        self.d, self.rows = k.let("T::arange(0, 4)[(None, ..)]", "d"), f"{self.i} < {self.m}"
        self.keys, self.values = (k.input(self.heads, self.n, 4) for _ in range(2))
        self.key_head = k.choice([self.head] * 3 + ["0", f"{self.head} / 2"])
        self.has_dots = k.chance(0.6, "products")

    def _queries(self):
        k = self.k
        loaded = k.load(k.input(self.heads, self.m, 4).at(self.head, self.i, self.d), self.rows)
        form = k.pick("queries", ["loaded", "mixed", "normalised", "from a loop"])
        if form == "from a loop":
            total = k.let(loaded, mutable=True)
            with k.block(f"for _ in 0..{self.program} % 3"):
                k.line(f"{total} = T::sin({total}) + {loaded};")
            return total
        scale = f"T::rsqrt(T::sum({loaded} * {loaded}, Some(1), true) + 1.0)"
        return {"loaded": loaded, "mixed": k.mix(loaded), "normalised": k.let(f"{loaded} * {scale}")}[form]

    def _ranges(self):
        """Each is what a `for` goes over, and how its variable gives the block's first key."""
        k, first, n, block = self.k, self.first, self.n, self.block
        end, steps = f"{first} + {self.height}", f"step_by({block})"
        return k.choice(
            [
                ((f"(0..{n}).{steps}", "t"),),
                ((f"(0..{n}.min({end})).{steps}", "t"),),
                ((f"(0..{first}).{steps}", "t"), (f"({first}..{end}).{steps}", "t")),
                ((f"({first}..{n}).{steps}", "t"),),
                ((f"({first} - {block}..{end}).{steps}", "t"),),
                ((f"({first}..{end}).{steps}.rev()", "t"),),
                ((f"{self.program} % 3..T::cdiv({n}, {block})", f"t * {block}"),),
                ((f"-1..{self.program} % 4 + {self.head}", f"(t + 1) * {block}"),),
                (("0..2", f"t * {block}"), (f"1..{self.program}", f"(t + 1) * {block}")),
                ((f"0..T::load({k.indices(1, 4)})", f"t * {block}"),),
            ],
        )

    def _block(self, tensor, j, start):
        k, masks = self.k, [f"{j} < {self.n}", f"{j} >= 0"]
        if tensor.strides[2] == "1" and self.block != 3 and k.chance(0.2, "a descriptor"):
            base = tensor.at(self.key_head, 0, 0)
            view = f"T::make_tensor_descriptor({base}, &[{self.n}, 4], &[{tensor.strides[1]}, 1], &[{self.block}, 4])"
            return k.let(f"T::load_tensor_descriptor({view}, &[{start}, 0])")
        masks += [f"{j} < {self.first} + {self.height}"] * k.chance(0.25, "a mask of the program's own")
        return k.load(tensor.at(self.key_head, j, self.d), *masks)

    def _addend(self, queries, start):
        k = self.k
        j = k.let(f"({start} + T::arange(0, {self.block}))[(.., None)]", "j")
        keys, values = (self._block(tensor, j, start) for tensor in (self.keys, self.values))
        if self.has_dots:
            scores = k.let(f"T::dot::<D, D>({queries}, T::trans({keys}))")
        else:
            scores = k.let(f"T::sum({queries}[(.., None, ..)] * {keys}[(None, .., ..)], Some(2))")
        weights = k.mix(scores)
        if k.chance(0.3, "a causal mask"):
            weights = k.let(f"T::where_(T::trans({j}) <= {self.i}, {weights}, 0.0)")
        if k.chance(0.2, "a gain that each trip loads"):
            weights = k.let(f"{weights} * {k.load(k.input(self.m).at(self.i), self.rows)}")
        if k.chance(0.2, "a bias for each key"):
            bias = k.load(k.input(self.n).at(j), f"{j} < {self.n}", f"{j} >= 0")
            weights = k.let(f"T::sin({weights} + T::trans({bias}))")
        if self.has_dots:
            return f"T::dot::<D, D>({weights}, {values})"
        return f"T::sum({weights}[(.., .., None)] * {values}[(None, .., ..)], Some(1))"

    def write(self):
        k, program = self.k, self.program
        queries, total = self._queries(), k.let(k.zeros(self.height, 4), "total", mutable=True)
        even = k.let(k.zeros(self.height, 4, value="0.5"), "even", mutable=True)
        tests = [None] * 4 + [
            f"{program} % 3 != 1",
            f"{self.first} < {self.m}",
            f"{program} + {self.head} > 1",
        ]
        with ExitStack() as branches:
            if test := k.choice(tests):
                is_else = k.chance(0.3)
                branches.enter_context(k.block(f"if !({test}) {{}} else" if is_else else f"if {test}"))
            for values, start in self._ranges():
                with k.block(f"for t in {values}"):
                    addend = k.let(self._addend(queries, k.let(start, "start")))
                    k.line(f"{total} = {total}{' * 0.5' * k.chance(0.1, 'a recurrence')} + {addend};")
                    if k.chance(0.3, "a tile with equal lanes"):
                        k.line(
                            f"{even} += T::sin(T::sum({addend}) * {k.zeros(self.height, 4, value='0.25')});"
                        )
        result = k.output(self.heads, self.m, 4).at(self.head, self.i, self.d)
        k.store(result, k.mix(total, even), self.rows)


def shared_loops(k):
    _SharedLoops(k).write()
