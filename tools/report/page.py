"""Builds the page. It gets its contents as JSON, and shows all of them as text."""

from __future__ import annotations

import argparse
import html
import json
import os
import re
from pathlib import Path
from typing import Any

from ...ir.codes import Code
from ...ir.errors import error
from ..building import Settings, build, plain_requests
from ..console import Console
from ..output import write_file
from ..selection import select
from .contents import Sources, ladders
from .weights import DEPTHS

SCRIPTS = (
    "expr.js",
    "launch.js",
    "state.js",
    "parts.js",
    "code_view.js",
    "launch_view.js",
    "passes_view.js",
    "page.js",
)
"""In the order in which they depend on one another."""


def run(args: argparse.Namespace, console: Console) -> None:
    files, defines = select([args.file], args.kernels, args.defines, console)
    if console.errors:
        return
    kernels = [(file, name) for file in files for name in file.kernels]
    if len(kernels) > 1:
        names = ", ".join(f"`{name}`" for _, name in kernels)
        raise error(
            Code.UNKNOWN_KERNEL, "a report is about one kernel", help=f"choose with `-k` from {names}"
        )
    [(file, name)] = kernels
    if any(os.path.realpath(source.path) == os.path.realpath(args.output) for source in file.module.sources):
        raise error(Code.UNWRITABLE, f"the report would overwrite its source, `{args.output}`")
    signature = file.module.signature(name)
    requests = plain_requests(file, signature, defines, args)
    settings = Settings.from_arguments(args)._replace(traced=True, with_sass=True, with_native_lines=True)
    results = list(build(requests, settings, console))
    if None in results:
        return
    sources = Sources(file.module.sources)
    data = {
        "kernel": name,
        "file": file.path.name,
        "forward": signature.derivation and signature.derivation.forward,
        "source": sources.rows,
        "depths": DEPTHS,
        "ladders": [ladder for built in filter(None, results) for ladder in ladders(built, sources)],
    }
    write_file(args.output, _page(name, data))
    console.say(f"wrote {args.output}")


def _page(title: str, data: dict[str, Any]) -> str:
    def asset(name: str) -> str:
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    # With no `<` in it, nothing can close the script element that holds the JSON.
    parts = {
        "title": html.escape(title),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": asset("page.css"),
        "script": "\n".join(map(asset, SCRIPTS)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], asset("page.html"))
