"""Which NVIDIA driver a cubin or PTX needs. Versions are in the driver's own numbering: 12080 is CUDA 12.8."""

from __future__ import annotations

import re

OLDEST = 12000
"""The oldest supported driver. It has every call that a launch makes."""

_BRANCHES = {
    **{12000: 525, 12010: 530, 12020: 535, 12030: 545, 12040: 550, 12050: 555, 12060: 560, 12070: 565},
    **{12080: 570, 12090: 575, 13000: 580, 13010: 590},
}
_PTX_VERSION = re.compile(rb"^\.version (\d+)\.(\d)\b", re.MULTILINE)
_ASSEMBLER = re.compile(rb"\0Cuda compilation tools, release (\d+)\.")


def is_cubin(image: bytes) -> bool:
    return image.startswith(b"\x7fELF")


def needed_by(image: bytes) -> int:
    """The oldest driver that loads the image.

    A cubin loads on any driver of its assembler's major version. PTX needs a driver that knows its PTX version.
    """
    if is_cubin(image):
        found = _ASSEMBLER.search(image)  # CUDA 12 names itself only in its cubins for sm_100 and later.
        return 1000 * int(found[1]) if found else OLDEST
    if not (found := _PTX_VERSION.search(image)):
        return OLDEST
    major, minor = int(found[1]), int(found[2])
    # PTX 8.0 came with CUDA 12.0, and CUDA 12.6 brought no new PTX version.
    return max(OLDEST, 1000 * (major + 4) + 10 * (minor + (major == 8 and minor > 5)))


def relabelled(image: bytes, driver: int) -> bytes:
    """Lowers the `.version` of PTX to one that the driver knows.

    The driver then refuses it only if it uses a newer feature.
    """
    if is_cubin(image) or needed_by(image) <= driver:
        return image
    major, minor = driver // 1000 - 4, driver % 1000 // 10
    return _PTX_VERSION.sub(b".version %d.%d" % (major, minor - (major == 8 and minor > 5)), image, 1)


def cuda_name(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def demand(image: bytes, arch: int | None) -> str:
    """The end of the error for a driver that is too old: which driver the image needs, and what to do."""
    version = needed_by(image)
    name = cuda_name(version)
    needs = f"NVIDIA driver {_BRANCHES[version]} ({name})" if version in _BRANCHES else f"a driver for {name}"
    # Triton assembles with CUDA 13 for sm_100 and later from 3.7 on, and for sm_90 from 3.9 on.
    triton = f"`pip install 'triton<{'3.9' if arch == 90 else '3.7'}'`"
    if version == OLDEST:
        cure = ""
    elif is_cubin(image):
        cure = f", or compile it after {triton}, whose cubins load on any driver for CUDA 12"
    else:
        cure = f", or compile cubins for this card with `--arch`, after {triton}"
    return f"needs {needs} or later: upgrade the driver{cure}"
