"""Builds a TTIR module from a legalised function, through Triton's MLIR builder."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...ir.analysis.structure import contains
from ...ir.builder import splatted
from ...ir.dtypes import DType
from ...ir.nodes import Block, Function, Op, Value
from ...ir.opcodes import MASK_SLOTS, Combine, Hint, Opcode, Precision
from ...ir.targets import has_warp_group_products
from ...ir.types import I32, I64, Type
from . import atomics, stagger
from .arithmetic import FLOAT_RULES, INTEGER_RULES, Arithmetic, Handle, Tile
from .bindings import cache_arguments, ir
from .line_table import columns_of, printable

_PRECISIONS = {"tf32": "TF32", "tf32rounded": "TF32", "tf32x3": "TF32x3", "ieee": "IEEE"}
_HINT_ATTRIBUTES = {
    Hint.MULTIPLE_OF: "tt.divisibility",
    Hint.CONTIGUOUS: "tt.contiguity",
    Hint.CONSTANT: "tt.constancy",
}
_LOAD_CACHING, _STORE_CACHING = ("ca", "cg", "cv"), ("wb", "cg", "cs")


def symbol_of(function: Function) -> str:
    return re.sub(r"\W|^(?=\d)|^_$", "__", function.name, flags=re.ASCII)


def build_module(function: Function, context: Any, arch: int, specializes: bool = False) -> Any:
    return _Emitter(context, function, arch, specializes).module


class _Emitter:
    def __init__(self, context: Any, function: Function, arch: int, specializes: bool) -> None:
        self.specializes, self.halves_blocks = specializes, specializes and has_warp_group_products(arch)
        builder = self.builder = ir.builder(context)
        self.context, self.math, self.function = context, Arithmetic(builder, arch), function
        self.handles: dict[Value, Handle] = {}
        self.block, self._parts = function.body, itertools.count()
        self._columns = columns_of(function)
        self._locate(function)
        self.module = builder.create_module()
        self.module.context = context
        # A bool crosses the launch as a byte.
        passed = [
            Type(DType.I8) if param.type == Type(DType.BOOL) else param.type for param in function.params
        ]
        signature = builder.get_function_ty([self.math.type_of(type_) for type_ in passed], [])
        self.entry = builder.get_or_insert_function(
            self.module, symbol_of(function), signature, "public", False
        )
        self.module.push_back(self.entry)
        builder.set_insertion_point_to_start(self.entry.add_entry_block())
        for index, (param, type_) in enumerate(zip(function.params, passed, strict=True)):
            self.handles[param] = self.math.cast(Tile(self.entry.args(index), type_), param.dtype).handle
        self._emit_ops(function.body)
        builder.ret([])

    def _locate(self, node: Op | Function) -> None:
        if node.span:
            name, line = node.span.source.name, node.span.line
            self.builder.set_loc(printable(name), line, self._columns[name, line, node.span.column])

    def _emit_ops(self, block: Block) -> list[Handle]:
        outer, self.block = self.block, block
        for op in block.ops:
            self._locate(op)
            operands = [Tile(self.handles[operand], operand.type) for operand in op.operands]
            made = EMITTERS[op.code](self, op, *operands)
            results = made if isinstance(made, list) else [] if made is None else [made]
            self.handles.update(
                zip(op.results, (r.handle if isinstance(r, Tile) else r for r in results), strict=True)
            )
        self.block = outer
        return [self.handles[value] for value in block.yields]

    @contextmanager
    def _inside(self, target: Any) -> Iterator[None]:
        position, location = self.builder.get_insertion_point(), self.builder.get_loc()
        self.builder.set_insertion_point_to_end(target)
        yield
        self.builder.restore_insertion_point(position)
        self.builder.set_loc(location)

    def _emit_region(self, block: Block, target: Any) -> list[Handle]:
        """Emits a region's ops. A hint may rebind a value, and that binding is undone at the region's end."""
        hinted = {
            op.operands[0]: self.handles.get(op.operands[0]) for op in block.ops if op.code is Opcode.HINT
        }
        self.handles.update({arg: target.arg(index) for index, arg in enumerate(block.args)})
        yields = self._emit_ops(block)
        self.handles.update(hinted)
        return yields

    def _new_block(self, region: Any, types: Sequence[Type]) -> Any:
        position = self.builder.get_insertion_point()
        block = self.builder.create_block_with_parent(region, [self.math.type_of(type_) for type_ in types])
        self.builder.restore_insertion_point(position)
        return block

    def _yield(self, values: list[Handle]) -> None:
        # An `if` or `for` without results comes with its terminator.
        if values:
            self.builder.create_yield_op(values)

    def _fill(self, block: Block, target: Any) -> None:
        with self._inside(target):
            self.builder.set_insertion_point_to_start(target)
            self._yield(self._emit_region(block, target))

    def _fill_with_call(self, block: Block, target: Any) -> None:
        """Outlines the block as a function, which `lowering.py` inlines again once its accesses have their layouts."""
        builder, inner = self.builder, list(block.walk())
        blocks = [block, *(region for op in inner for region in op.regions)]
        own = {value for op in inner for value in op.results}.union(*(each.args for each in blocks))
        used = [
            *(value for op in inner for value in op.operands),
            *(v for each in blocks for v in each.yields),
        ]
        outer = {value: self.handles[value] for value in used if value not in own}
        constants = [value.op for value in outer if value.op and value.op.code is Opcode.CONST]
        passed = [value for value in outer if value.op not in constants]
        types = ([self.math.type_of(value.type) for value in values] for values in (passed, block.yields))
        name = f"{symbol_of(self.function)}_part{next(self._parts)}"
        # A fresh builder has no block, into which the function would go, and no source line, which each inlined op
        # would get.
        bare = ir.builder(self.context)
        callee = bare.get_or_insert_function(
            self.module, name, builder.get_function_ty(*types), "private", False
        )
        self.module.push_back(callee)
        with self._inside(callee.add_entry_block()):
            self.handles.update({value: callee.args(index) for index, value in enumerate(passed)})
            self._emit_ops(Block([], constants))
            builder.ret(self._emit_region(block, None))
        self.handles.update(outer)
        bare.set_insertion_point_to_start(target)
        call = bare.call(callee, [outer[value] for value in passed])
        if block.yields:
            bare.create_yield_op([call.get_result(index) for index in range(len(block.yields))])

    @staticmethod
    def _results(made: Any, op: Op) -> list[Handle]:
        return [made.get_result(index) for index in range(len(op.results))]

    def _statement(self, ptx: str) -> None:
        """Emits a PTX statement. Inline assembly must have a result, so it gets a dummy one."""
        self.builder.create_inline_asm(f"{ptx} mov.b32 $0, 0;", "=r", [], [self.math.type_of(I32)], False, 1)

    def if_(self, op: Op, condition: Tile) -> list[Handle]:
        made = self.builder.create_if_op(
            [self.math.type_of(r.type) for r in op.results], condition.handle, True
        )
        if op.attrs.get("alone"):
            self._fill_with_call(op.regions[0], made.get_then_block())
        else:
            self._fill(op.regions[0], made.get_then_block())
        self._fill(op.regions[1], made.get_else_block())
        return self._results(made, op)

    def for_(self, op: Op, start: Tile, end: Tile, *inits: Tile) -> list[Handle]:
        step = self.math.constant(1, start.type.dtype)
        if _would_be_widened(op):
            end = Tile(self.math.assembly("mov.b32 $0, $1;", "=r,r", end), end.type)
        made = self.builder.create_for_op(
            start.handle, end.handle, step.handle, [init.handle for init in inits]
        )
        if "stages" in op.attrs:
            made.set_attr("tt.num_stages", self.builder.get_int32_attr(op.attrs["stages"]))
        if op.attrs.get("stagger"):
            made.set_attr(stagger.ATTRIBUTE, self.builder.get_unit_attr())
        if op.attrs.get("warp_specialize") and self.specializes:
            made.set_attr("tt.warp_specialize", self.builder.get_unit_attr())
        self._fill(op.regions[0], made.get_body(0))
        # The pipeliner runs iterations past the loop's end, and cannot predicate an assembly statement in them.
        if op.attrs.get("unroll") == 1 and op.attrs.get("stages", 1) == 1 and not contains(op, [Opcode.DOT]):
            with self._inside(made.get_body(0)):
                self.builder.set_insertion_point_to_start(made.get_body(0))
                self._statement('.pragma "nounroll";')
        return self._results(made, op)

    def while_(self, op: Op, *inits: Tile) -> list[Handle]:
        types = [init.type for init in inits]
        made = self.builder.create_while_op(
            [self.math.type_of(t) for t in types], [init.handle for init in inits]
        )
        test, body = (self._new_block(region, types) for region in (made.get_before(), made.get_after()))
        with self._inside(test):
            (condition,) = self._emit_region(op.regions[0], test)
            self.builder.create_condition_op(condition, [test.arg(index) for index in range(len(types))])
        with self._inside(body):
            # ptxas unrolls a loop as if its counter could not wrap. Loops whose counters cannot wrap are `for` loops
            # by now.
            self._statement('.pragma "nounroll";')
            self.builder.create_yield_op(self._emit_region(op.regions[1], body))
        return self._results(made, op)

    def reduce(self, op: Op, source: Tile) -> Tile:
        element = Type(DType.I32 if source.type.dtype is DType.BOOL else source.type.dtype)
        made = self.builder.create_reduce([self.math.cast(source, element.dtype).handle], op.attrs["axis"])
        block = self._new_block(made.get_region(0), [element, element])
        with self._inside(block):
            code = Opcode(Combine(op.attrs["kind"]).value)
            self.builder.create_reduce_ret(
                self.math.apply(code, *(Tile(block.arg(i), element) for i in (0, 1))).handle
            )
        return self.math.cast(Tile(made.get_result(0), element.with_shape(op.result.shape)), op.result.dtype)

    def fold_or_scan(self, op: Op, *sources: Tile) -> list[Handle]:
        builder, handles, axis = self.builder, [source.handle for source in sources], op.attrs["axis"]
        is_scan = op.code is Opcode.SCAN
        made = (
            builder.create_scan(handles, axis, op.attrs["reverse"])
            if is_scan
            else builder.create_reduce(handles, axis)
        )
        block = self._new_block(made.get_region(0), [arg.type for arg in op.regions[0].args])
        with self._inside(block):
            (builder.create_scan_ret if is_scan else builder.create_reduce_ret)(
                *self._emit_region(op.regions[0], block)
            )
        return self._results(made, op)

    def broadcast(self, op: Op, source: Tile) -> Handle:
        if source.type.shape:
            return self.builder.create_broadcast(source.handle, list(op.result.shape))
        return self.builder.create_splat(self.math.type_of(op.result.type), source.handle)

    def histogram(self, op: Op, values: Tile, mask: Tile) -> Handle:
        bins = op.result.type.size
        counted = self.math.apply(
            Opcode.AND, mask, self.math.apply(Opcode.LT, self.math.cast(values, DType.U32), bins)
        )
        return self.builder.create_histogram(values.handle, bins, counted.handle)

    def dot(self, op: Op, a: Tile, b: Tile, accumulator: Tile) -> Handle:
        precision = _PRECISIONS[op.attrs["precision"]] if a.type.dtype is DType.F32 else "IEEE"
        # How many products of fp8 the tensor cores may add before their sum joins a true f32.
        unbroken = min(a.type.shape[-1], 128) if op.attrs["precision"] == Precision.IEEE else 2**30
        return self.builder.create_dot(
            a.handle,
            b.handle,
            accumulator.handle,
            getattr(ir.INPUT_PRECISION, precision),
            unbroken * a.type.dtype.is_fp8,
        )

    def _caching(self, op: Op, allowed: Sequence[str]) -> tuple[Any, ...]:
        """The cache modifier and eviction policy, both hints.

        PTX takes only some modifiers on each access, and none with a policy.
        """
        cache = op.attrs.get("cache") if op.attrs.get("cache") in allowed else None
        if op.attrs.get("volatile"):
            return cache_arguments(self.builder, None, None)
        return cache_arguments(self.builder, cache, None if cache else op.attrs.get("evict"))

    def load(self, op: Op, pointers: Tile, mask: Tile, fill: Tile) -> Tile:
        stored = _in_memory(op.result.dtype)
        pads = _can_pad_with(op.operands[2])
        padding = self.math.cast(fill, stored) if pads else self.math.constant(0, stored, op.result.shape)
        options = *self._caching(op, _LOAD_CACHING), bool(op.attrs.get("volatile"))
        if op.operands[1].constant is True:
            loaded = self.builder.create_load(pointers.handle, *options)
        else:
            loaded = self.builder.create_masked_load(pointers.handle, mask.handle, padding.handle, *options)
        result = self.math.cast(Tile(loaded, Type(stored, op.result.shape)), op.result.dtype)
        return result if pads else self.math.select(mask, result, fill)

    def item(self, op: Op, table: Tile, *place: Tile) -> Handle:
        """An index that is out of range gives zero, or null."""
        builder, math, result = self.builder, self.math, op.result.type
        stored = DType.I64 if result.is_pointer else _in_memory(result.dtype)
        item = math.constant(0, stored)
        if place:
            is_inside = math.apply(Opcode.LT, *(math.cast(each, DType.U64) for each in place))
            pointer, caching = builder.create_addptr(table.handle, place[0].handle), self._caching(op, ())
            loaded = builder.create_masked_load(pointer, is_inside.handle, item.handle, *caching, False)
            item = Tile(loaded, item.type)
        if result.is_pointer:
            return builder.create_int_to_ptr(item.handle, math.type_of(result))
        return math.cast(item, result.dtype).handle

    def store(self, op: Op, pointers: Tile, values: Tile, mask: Tile) -> None:
        stored, caching = (
            self.math.cast(values, _in_memory(values.type.dtype)),
            self._caching(op, _STORE_CACHING),
        )
        if op.attrs.get("ordered"):
            self._statement("bar.sync 0;")  # Triton would not pipeline a loop with its own barrier op.
        if op.operands[2].constant is True:
            self.builder.create_store(pointers.handle, stored.handle, *caching)
        else:
            self.builder.create_masked_store(pointers.handle, stored.handle, mask.handle, *caching)

    def tma_descriptor(self, op: Op, base: Tile, *sizes: Tile) -> Handle:
        block = op.result.type
        shape = [size.handle for size in sizes[: block.rank]]
        strides = [self.math.cast(stride, DType.I64).handle for stride in sizes[block.rank :]]
        padding = ir.PADDING_OPTION.PAD_NAN if op.attrs.get("pad_nan") else ir.PADDING_OPTION.PAD_ZERO
        return self.builder.create_make_tensor_descriptor(
            base.handle, shape, strides, list(block.shape), block.dtype.is_signed, padding
        )

    def descriptor_load(self, op: Op, descriptor: Tile, *offsets: Tile) -> Handle:
        caching = cache_arguments(self.builder, None, None)
        return self.builder.create_descriptor_load(descriptor.handle, self._own_copies(offsets), *caching)

    def descriptor_store(self, op: Op, descriptor: Tile, values: Tile, *offsets: Tile) -> None:
        if op.attrs.get("ordered"):
            # Triton waits only until the last store has read its source. The barrier that it puts before
            # this one then makes every thread's wait count.
            self._statement("cp.async.bulk.wait_group 0;")
        self.builder.create_descriptor_store(descriptor.handle, values.handle, self._own_copies(offsets))

    def _own_copies(self, offsets: Sequence[Tile]) -> list[Handle]:
        """Private copies of the offsets.

        When Triton halves a block between two warp groups, it changes the offset for all its users.
        """
        if not self.halves_blocks:
            return [each.handle for each in offsets]
        return [
            self.math.assembly(f"mov.b32 $0, $1; // {next(self._parts)}", "=r,r", each) for each in offsets
        ]

    def barrier(self, op: Op) -> None:
        if op.attrs.get("copies"):
            self._statement("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
        self.builder.create_barrier()

    def hint(self, op: Op, subject: Tile) -> None:
        value, kind, values = op.operands[0], Hint(op.attrs["kind"]), op.attrs["values"]
        if value.shape:
            # An attribute applies to every use of the value, so the value must be defined in the block where the hint
            # holds.
            if value.op in self.block.ops and not value.op.regions and value.constant is None:
                subject.handle.set_attr(_HINT_ATTRIBUTES[kind], ir.make_attr(list(values), self.context))
        elif kind is not Hint.MULTIPLE_OF:
            return
        elif value in self.function.params and self.block is self.function.body:
            self.entry.set_arg_attr(self.function.params.index(value), _HINT_ATTRIBUTES[kind], values[0])
        else:
            self.handles[value] = self._with_low_bits_cleared(subject, values[0].bit_length() - 1)

    def _with_low_bits_cleared(self, subject: Tile, count: int) -> Handle:
        """The same value, in a form from which Triton's analysis can see its alignment."""
        math, is_pointer = self.math, subject.type.is_pointer
        number = (
            Tile(self.builder.create_ptr_to_int(subject.handle, math.type_of(I64)), I64)
            if is_pointer
            else subject
        )
        if count >= number.type.dtype.bits - 1:
            return subject.handle
        cleared = math.apply(Opcode.MUL, math.apply(Opcode.SHR, number, count), 1 << count).handle
        if not is_pointer:
            return cleared
        # Triton's analysis does not follow an integer into a pointer.
        pointer = self.builder.create_int_to_ptr(cleared, math.type_of(subject.type))
        pointer.set_attr(_HINT_ATTRIBUTES[Hint.MULTIPLE_OF], ir.make_attr([1 << count], self.context))
        return pointer

    def assume(self, op: Op, condition: Tile) -> None:
        if not condition.type.shape:  # LLVM can assume only a scalar.
            self.builder.create_assume(condition.handle)

    def print(self, op: Op, value: Tile) -> None:
        # The prefix becomes part of a printf format.
        prefix = f" {op.attrs['prefix']}: ".replace("%", "%%")
        self.builder.create_print(prefix, op.attrs["hex"], [value.handle], [int(value.type.dtype.is_signed)])

    def inline_asm(self, op: Op, *operands: Tile) -> list[Handle]:
        text, constraints, pure, pack = (op.attrs[name] for name in ("asm", "constraints", "pure", "pack"))
        types = [self.math.type_of(result.type) for result in op.results]
        made = self.builder.create_inline_asm(
            text, constraints, [x.handle for x in operands], types, pure, pack
        )
        return [made.get_result(number) for number in range(len(types))]


def _would_be_widened(loop: Op) -> bool:
    """Whether LLVM would widen the loop's indices to 64 bits, which doubles the registers and the comparisons.

    It does so when a trip count such as `cdiv(n, BLOCK)` lets it prove that `t * BLOCK + lane` does not wrap.
    """
    end = loop.operands[1]
    is_computed = end.type == I32 and end.op is not None and end.constant is None
    return is_computed and any(op.code in MASK_SLOTS and op.operands[0].shape for op in loop.walk())


def _can_pad_with(fill: Value) -> bool:
    """Whether Triton's masked load handles this fill correctly. Otherwise the fill is selected after the load."""
    if fill.dtype.is_int and fill.dtype.bits < 32:
        # Triton packs a constant fill into words with its sign spread over the neighbours.
        return fill.constant is not None and 0 <= fill.constant < 1 << (fill.dtype.bits - 1)
    # Triton 3.6 takes lanes with one address and one mask to be equal, whatever their fills.
    return splatted(fill) is not None


def _in_memory(dtype: DType) -> DType:
    return DType.I8 if dtype is DType.BOOL else dtype


def _arange(e: _Emitter, op: Op) -> Tile:
    type_, start = op.result.type, op.attrs["start"]
    lanes = Tile(e.builder.create_make_range(e.math.type_of(type_), 0, type_.size), type_)
    return e.math.apply(Opcode.ADD, lanes, start) if start else lanes


EMITTERS: dict[Opcode, Callable[..., Any]] = {
    **dict.fromkeys(
        [*INTEGER_RULES, *FLOAT_RULES], lambda e, op, *operands: e.math.apply(op.code, *operands)
    ),
    Opcode.CONST: lambda e, op: e.math.constant(op.attrs["value"], op.result.dtype),
    Opcode.PROGRAM_ID: lambda e, op: e.builder.create_get_program_id(op.attrs["axis"]),
    Opcode.NUM_PROGRAMS: lambda e, op: e.builder.create_get_num_programs(op.attrs["axis"]),
    Opcode.ARANGE: _arange,
    Opcode.SELECT: lambda e, op, *operands: e.math.select(*operands),
    Opcode.CAST: lambda e, op, x: e.math.cast(x, op.result.dtype, bool(op.attrs.get("toward_zero"))),
    Opcode.BITCAST: lambda e, op, x: e.math.bitcast(x, op.result.dtype),
    Opcode.ADDPTR: lambda e, op, pointer, offset: e.builder.create_addptr(pointer.handle, offset.handle),
    Opcode.ADDRESS: lambda e, op, x: e.builder.create_ptr_to_int(x.handle, e.math.type_of(op.result.type)),
    Opcode.BROADCAST: _Emitter.broadcast,
    Opcode.EXPAND_DIMS: lambda e, op, x: e.builder.create_expand_dims(x.handle, op.attrs["axis"]),
    Opcode.RESHAPE: lambda e, op, x: e.builder.create_reshape(x.handle, list(op.result.shape), False),
    Opcode.TRANSPOSE: lambda e, op, x: e.builder.create_trans(x.handle, list(op.attrs["order"])),
    Opcode.JOIN: lambda e, op, a, b: e.builder.create_join(a.handle, b.handle),
    Opcode.SPLIT: lambda e, op, x: list(e.builder.create_split(x.handle)),
    Opcode.GATHER: lambda e, op, x, at: e.builder.create_gather(x.handle, at.handle, op.attrs["axis"]),
    Opcode.HISTOGRAM: _Emitter.histogram,
    Opcode.REDUCE: _Emitter.reduce,
    Opcode.FOLD: _Emitter.fold_or_scan,
    Opcode.SCAN: _Emitter.fold_or_scan,
    Opcode.ITEM: _Emitter.item,
    Opcode.DOT: _Emitter.dot,
    Opcode.LOAD: _Emitter.load,
    Opcode.STORE: _Emitter.store,
    Opcode.ATOMIC: lambda e, op, *operands: atomics.read_modify_write(e.math, op, *operands),
    Opcode.ATOMIC_CAS: lambda e, op, *operands: atomics.compare_and_swap(e.math, op, *operands),
    Opcode.TMA_DESCRIPTOR: _Emitter.tma_descriptor,
    Opcode.DESCRIPTOR_LOAD: _Emitter.descriptor_load,
    Opcode.DESCRIPTOR_STORE: _Emitter.descriptor_store,
    Opcode.HINT: _Emitter.hint,
    Opcode.ASSUME: _Emitter.assume,
    Opcode.ASSERT: lambda e, op, x: e.builder.create_assert(x.handle, op.attrs["message"]),
    Opcode.PRINT: _Emitter.print,
    Opcode.BARRIER: _Emitter.barrier,
    Opcode.INLINE_ASM: _Emitter.inline_asm,
    Opcode.IF: _Emitter.if_,
    Opcode.FOR: _Emitter.for_,
    Opcode.WHILE: _Emitter.while_,
}
"""Every op but DESCRIPTOR, which the passes have turned into TMA or pointers."""
