"""`teenyc lsp`: a language server, which shows in an editor what the compiler knows of a kernel.

`server.py` talks to the editor. `workspace.py` holds the open files, and makes a `Program` of each, which runs
the compiler's frontend. The other modules each answer one kind of request from a program.
"""

from __future__ import annotations

import argparse
from importlib.util import find_spec

from ...ir.errors import TeenycError
from ..console import Console


def run(args: argparse.Namespace, console: Console) -> None:
    if not find_spec("pygls"):
        raise TeenycError("`teenyc lsp` needs the package pygls: install it with `pip install 'teenyc[lsp]'`")
    from .server import serve

    serve()
