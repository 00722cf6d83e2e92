"""What tuning needs of a kernel that is compiled on demand."""

from __future__ import annotations

from typing import Any, Protocol

from ..ir.expr import Leaves
from ..ir.options import Options
from ..ir.targets import Arch
from ..runtime.arguments import Config
from ..runtime.code import Code
from ..source_file import SourceFile


class Tunable(Code, Protocol):
    file: SourceFile
    name: str
    options: Options
    options_key: Any

    @property
    def best_processor(self) -> str | None:
        """What `Code.processor` gives, which is the same for every instance."""

    def is_scheduled(self, config: Config, leaves: Leaves, arch: Arch) -> bool:
        """Whether the compiler would replace the instance's tiles with a schedule in that launch."""

    def has_stopgap(self, config: Config) -> bool:
        """Whether the compiler fell back on plainer code for the instance."""
