"""The C functions of one instance: its host program for every target that was built, and the loading of its code."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.packages import Instance
from ...ir.signature import Signature
from .c import Images, Printer
from .c_text import function
from .standalone import Standalone


class InstanceCode:
    """`static int NAME(Call *c)`, which launches the instance, and `NAMELoad`, which loads its images."""

    def __init__(self, name: str, signature: Signature, instance: Instance, images: Images) -> None:
        self.name, self._signature, self._images = name, signature, images
        self._host = Standalone(signature, instance)
        self.dtypes = self._host.dtypes

    def definitions(self) -> Iterator[str]:
        printer, lines = Printer(self.dtypes, self._images), []
        if self._signature.grid:
            statements, sizes = self._host.source_grid()
            lines += ["{", *(f"  {line}" for line in printer.lines(statements))]
            lines += [
                f"  c->grid[{axis}] = (int64_t){printer.text(size)};" for axis, size in enumerate(sizes)
            ]
            lines.append("}")
        lines += Printer(self.dtypes, self._images).lines(self._host.program())
        yield function(f"static int {self.name}(Call *c)", lines)
        yield function(f"static int {self.name}Load(const Call *c)", [*self._loading()])

    def _loading(self) -> Iterator[str]:
        printer = Printer(self.dtypes, self._images, has_device=True)
        yield "void *function;"
        for when, binaries in self._host.loads():
            yield f"if ({printer.text(when)}) {{"
            for image in map(self._images.name, binaries):
                yield f"  if ({image}.sharedBytes <= c->sharedBytes) TRY(load(c, &{image}, &function));"
            yield from ("  return TEENYC_OK;", "}")
        yield from printer.lines(self._host.no_code())
