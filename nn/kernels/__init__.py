"""The kernels of the layers. Each is compiled when it is first launched."""

from pathlib import Path

from ...library import load

_FOLDER = Path(__file__).parent

products = load(_FOLDER / "products.rs")
gradients = load(_FOLDER / "gradients.rs")
ieee_gradients = load(_FOLDER / "gradients.rs", descriptors="pointers")
"""These use pointers, since Triton spills registers where an IEEE product needs a TMA block transposed."""
channels = load(_FOLDER / "channels.rs", deterministic=True)
copies = load(_FOLDER / "copies.rs")
newton_schulz = load(_FOLDER / "newton_schulz.rs")
muon = load(_FOLDER / "muon.rs")

# For the functions that allocate nothing. The optimiser, and TMA on the device, may take scratch memory.
products_as_written = load(_FOLDER / "products.rs", optimize=False, descriptors="pointers")
channels_as_written = load(_FOLDER / "channels.rs", optimize=False, descriptors="pointers")
