"""The compile driver, which takes a kernel's IR through the passes and a backend."""

from ..ir.options import Options
from .compiled import Compiled, Trace
from .foreign_host import ForeignLadder, compile_for_foreign_host
from .job import Job

__all__ = ["Compiled", "ForeignLadder", "Job", "Options", "Trace", "compile_for_foreign_host"]
