"""What compiled code shows of its speed: how it moves global memory, how it multiplies, and what it spills."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from teenyc.backend.triton.ptx_loops import blocks_of

ARCH, SM_COUNT = 90, 132
"""An H100."""
VECTOR_BYTES = 16
TENSOR_CORES = ("", "mma", "wgmma", "tcgen05")
"""From the slowest to the fastest."""
_BULK_SHARE = 0.2
"""Of the bytes that a thread moves. A width that carries less, as for a bias, does not set the pace."""

_INSTRUCTION = re.compile(
    r"\b(?:ld\.global|st\.global|cp\.async\.c[ag]|cp\.async\.bulk\.tensor|mma\.sync|wgmma\.mma_async|tcgen05\.mma)[^;]*"
)


class Profile(NamedTuple):
    load_bytes: int
    """How much one load moves, for the bulk of what the hot loops read. TMA counts as the widest."""
    store_bytes: int
    copies: str
    """`TMA` or `cp.async`, if that is how the hot loops read."""
    is_pipelined: bool
    """Whether those copies run an iteration or more ahead."""
    tensor_cores: str
    spilled_bytes: int
    idle_sms: int
    """Those for which the grid has no program."""

    def __str__(self):
        parts = [f"{self.load_bytes}/{self.store_bytes}", self.copies, self.tensor_cores]
        parts += ["unpipelined"] * bool(self.tensor_cores and not self.is_pipelined)
        parts += [f"spills {self.spilled_bytes}"] * bool(self.spilled_bytes)
        parts += [f"{self.idle_sms} SMs idle"] * bool(self.idle_sms)
        return " ".join(filter(None, parts))


def instructions(ptx):
    """Counts those that move global memory or multiply on tensor cores, by name."""
    return Counter(each.split()[0] for each in _INSTRUCTION.findall(ptx))


def profile(ptx, spilled_bytes=0, programs=SM_COUNT):
    """The hot loops are the most deeply nested of those that read. With none, the whole kernel is hot."""
    by_loop = _by_loop(ptx)
    reads = {loop: found for loop, texts in by_loop.items() if (found := list(filter(_is_read, texts)))}
    deepest = max((depth for depth, _ in reads), default=0)
    hot = [texts for (depth, _), texts in reads.items() if depth == deepest]
    everything = [text for texts in by_loop.values() for text in texts]

    in_loops = [text for texts in hot for text in texts]
    copies = list(filter(_is_copy, in_loops))
    is_copied = sum(map(_bytes, copies)) > (1 - _BULK_SHARE) * sum(map(_bytes, in_loops))
    ahead = sum(map(_is_copy, everything)) - sum(map(_is_copy, in_loops))
    return Profile(
        min(map(_bulk_width, hot), default=0),
        _bulk_width(filter(_is_write, everything)),
        "" if not is_copied else "TMA" if ".bulk." in copies[0] else "cp.async",
        is_copied and ahead >= len(copies),
        max(
            ({text.split(".")[0] for text in everything} & {*TENSOR_CORES}),
            key=TENSOR_CORES.index,
            default="",
        ),
        spilled_bytes,
        max(0, SM_COUNT - programs),
    )


def cliffs(ours, peer, *, stores_matter=True):
    """The ways in which one profile is plainly worse than another of the same work."""
    found = []
    if ours.load_bytes < peer.load_bytes:
        found.append(f"loads {ours.load_bytes} bytes at a time, not {peer.load_bytes}")
    if stores_matter and ours.store_bytes < peer.store_bytes:
        found.append(f"stores {ours.store_bytes} bytes at a time, not {peer.store_bytes}")
    if TENSOR_CORES.index(ours.tensor_cores) < TENSOR_CORES.index(peer.tensor_cores):
        found.append(f"has no {peer.tensor_cores}")
    # Other kernels hide the wait for memory behind the other programs on their SM.
    if peer.tensor_cores and peer.is_pipelined and not ours.is_pipelined:
        found.append("is not pipelined")
    if ours.spilled_bytes > peer.spilled_bytes:
        found.append(f"spills {ours.spilled_bytes} bytes, not {peer.spilled_bytes}")
    if ours.idle_sms > peer.idle_sms + SM_COUNT // 10:
        found.append(f"leaves {ours.idle_sms} SMs idle, not {peer.idle_sms}")
    return found


def _by_loop(ptx):
    """The instructions of each loop, by its depth and its first block. Those outside all loops have depth 0."""
    found = defaultdict(list)
    for block in blocks_of(ptx):
        found[block.depth, block.loop] += _INSTRUCTION.findall(block.text)
    return found


def _is_copy(text):
    return bool(re.match(r"cp\.async\S*\.shared[\w:]*\.global", text))


def _is_read(text):
    return text.startswith("ld.") or _is_copy(text)


def _is_write(text):
    return text.startswith(("st.", "cp.")) and not _is_copy(text)


def _bytes(text):
    if ".bulk." in text:
        return VECTOR_BYTES
    if text.startswith("cp."):
        return int(text.split(",")[2], 0)
    count, bits = re.search(r"(?:\.v(\d))?\.[bfsu](\d+)\s", text).groups()
    return int(count or 1) * int(bits) // 8


def _bulk_width(texts):
    """The narrowest access that, with those narrower still, carries a good share of the bytes."""
    widths, carried = sorted(map(_bytes, texts)), 0
    for width in widths:
        carried += width
        if carried >= _BULK_SHARE * sum(widths):
            return width
    return 0
