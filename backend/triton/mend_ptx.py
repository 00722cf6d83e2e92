"""Replaces the instructions that ptxas assembles wrongly."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ...ir.analysis.structure import contains
from ...ir.nodes import Function
from ...ir.opcodes import CONTROL, Opcode
from .ptx_loops import blocks_of

_REDUX = re.compile(r"redux\.sync\.(\S+)\s+(%\w+), ([^,;]+), [^;]+;")
"""Matches a `redux`. Its last operand names the lanes that take part, and Triton always names all."""
_PACKED_ADDITION = re.compile(r"(?<=^\t)add\.s16x2\s+(%\w+), ([^,;]+), ([^,;]+);", re.MULTILINE)
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%rd\d+),")
_DESCRIPTOR = re.compile(r"(or|add)\.[bs]64\s+(%rd\d+), (%rd\d+), (-?\d+);")
"""Matches arithmetic on a `wgmma` operand's descriptor.

That is a 14-bit shared address, and constant fields that no sum carries into.
"""
_TARGETS = re.compile(r"[a-z][\w.:]*\s+(\{[^}]*\}|%\w+)")
_FLAG = re.compile(r"selp\.[bsu](?:16|32|64)\s+(%\w+), (?:0|-?1), (?:0|-?1), ")
_BITWISE = re.compile(r"\b(or|and)\.b(16|32|64)\s+(%\w+), (%\w+), (%\w+);")
_FP8_PAIR = re.compile(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32\s+(%rs\d+),")
_PACKING = re.compile(r"mov\.b32\s+(%r\d+), \{(%rs\d+), (%rs\d+)\};")
_COPY = re.compile(r"^\s*mov\.b32 (%r\d+), (%r\d+);", re.MULTILINE)
_FENCE = "wgmma.fence.sync.aligned;"
_LEFT_REGISTERS = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}")
_PRODUCT = re.compile(r"wgmma\.mma_async[^;]+;")


def without_conditional_redux(ptx: str, function: Function) -> str:
    """Replaces `redux` with shuffles.

    When ptxas predicates a short branch, it can give a `redux` the wrong predicate.
    """
    if any(op.code in CONTROL and contains(op, (Opcode.REDUCE, Opcode.FOLD)) for op in function.body.ops):
        return _REDUX.sub(_butterfly, ptx)
    return ptx


def without_packed_additions(ptx: str) -> str:
    """Splits packed 16-bit additions, since ptxas 12.9 loses a constant that two of them share."""
    return _PACKED_ADDITION.sub(
        r"{ .reg .b32 word; .reg .b16 half<4>; "
        r"mov.b32 word, \2; mov.b32 {half0, half1}, word; mov.b32 word, \3; mov.b32 {half2, half3}, word; "
        r"add.s16 half0, half0, half2; add.s16 half1, half1, half3; mov.b32 \1, {half0, half1}; }",
        ptx,
    )


def without_shared_descriptor_sums(ptx: str) -> str:
    """Adds to `wgmma` descriptors in 32 bits.

    ptxas 12.8 loses an address that two groups of products add to in 64 bits.
    """
    groups = [
        set(re.findall(r"%rd\d+", "".join(_PRODUCT.findall(group))))
        for group in ptx.split("wgmma.commit_group")
    ]
    addresses = set(_WIDENING.findall(ptx))
    address_of = {made: base for _, made, base, _ in _DESCRIPTOR.findall(ptx) if base in addresses}
    readers = Counter(base for group in groups for base in {address_of.get(made) for made in group} if base)
    descriptors = set().union(*groups)

    def narrowed(found: re.Match[str]) -> str:
        combine, made, base, constant = found.groups()
        if made not in descriptors or readers[base] < 2:
            return found[0]
        high, low = divmod(int(constant) % 2**64, 2**32)
        instruction = "or.b32" if combine == "or" else "add.u32"
        return (
            f"{{ .reg .b32 low, high; cvt.u32.u64 low, {base}; {instruction} low, low, {low}; "
            f"mov.b32 high, {high}; mov.b64 {made}, {{low, high}}; }}"
        )

    return _DESCRIPTOR.sub(narrowed, ptx)


def without_invariant_operands(ptx: str) -> str:
    """Keeps ptxas from reusing the registers of a loop-invariant left operand, which the next iteration still needs.

    The loop is made to write one register of each such group of four, with an `xor` of a zero that ptxas cannot see.
    """
    blocks, mended = blocks_of(ptx), []
    written: defaultdict[str, set[str]] = defaultdict(set)
    for block in blocks if _LEFT_REGISTERS.search(ptx) else ():
        written[block.loop].update(re.findall(r"%\w+", " ".join(_TARGETS.findall(block.text))))
    for block in blocks if written else ():
        # Triton 3.9 copies each operand inside the loop, and ptxas sees through a copy.
        copies = _COPY.findall(block.text)
        written[block.loop] -= {copy for copy, source in copies if source not in written[block.loop]}
    for block in blocks:
        text, *groups = block.text.split(_FENCE)
        for group in groups:
            firsts = [four.split(",")[0] for four in _LEFT_REGISTERS.findall(group)] if block.loop else []
            if fixed := [each for each in dict.fromkeys(firsts) if each not in written[block.loop]]:
                touches = " ".join(f"xor.b32 {each}, {each}, zero;" for each in fixed)
                text += f"{{ .reg .b32 zero; mov.u32 zero, %nsmid; shr.u32 zero, zero, 30; {touches} }} "
            text += _FENCE + group
        mended.append(text)
    return "".join(mended)


def without_merged_fp8_pairs(ptx: str) -> str:
    """Packs fp8 pairs with `prmt`.

    ptxas would merge the cast into the packing `mov`, although the other half reads the cast's result.
    """
    pairs = set(_FP8_PAIR.findall(ptx))
    uses = Counter(re.findall(r"%rs\d+", ptx) if pairs else ())

    def unmerged(found: re.Match[str]) -> str:
        made, low, high = found.groups()
        if low not in pairs or uses[low] <= 2:
            return found[0]
        return (
            f"{{ .reg .b32 low, high; cvt.u32.u16 low, {low}; cvt.u32.u16 high, {high}; "
            f"prmt.b32 {made}, low, high, 0x5410; }}"
        )

    return _PACKING.sub(unmerged, ptx) if pairs else ptx


def without_ors_of_flags(ptx: str) -> str:
    """Replaces an `or` of flags with a maximum, which is the same for 0, 1 and -1.

    ptxas would turn the `or` into logic on predicates, and drop negations.
    """
    writes = Counter(re.findall(r"%\w+", " ".join(_TARGETS.findall(ptx))))
    flags = {register for register in _FLAG.findall(ptx) if writes[register] == 1}

    def replaced(found: re.Match[str]) -> str:
        combine, bits, made, left, right = found.groups()
        if not flags.issuperset((left, right)):
            return found[0]
        if writes[made] == 1:
            flags.add(made)
        return f"max.u{bits} {made}, {left}, {right};" if combine == "or" else found[0]

    return _BITWISE.sub(replaced, ptx) if flags else ptx


def _butterfly(redux: re.Match[str]) -> str:
    combine, total, value = redux.groups()
    steps = (
        f"shfl.sync.bfly.b32 other, {total}, {distance}, 31, -1; {combine} {total}, {total}, other;"
        for distance in (16, 8, 4, 2, 1)
    )
    return f"{{ .reg .b32 other; mov.b32 {total}, {value}; {' '.join(steps)} }}"
