"""How soon the language server answers an edit, as an editor sees it.

    python -m benchmarks.editing FILE_OR_FOLDER [--rounds N]

In a folder it takes the largest file, and the file with the most kernels. It types into the file over the
server's standard input, and times each keystroke until the diagnostics of that version have come back. The peer is
`teenyc check` on the same file, which is what a save hook would run. It needs no GPU.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from teenyc.frontend.module import read_module
from teenyc.ir.errors import CompileError

COMMAND = [sys.executable, "-m", "teenyc.tools"]
TYPED = "let typed = T::arange(0, 16).lt(no_such_name);"


class Session:
    def __init__(self, client, path):
        self.client, self.uri, self.version = client, path.resolve().as_uri(), 0
        self.id = types.TextDocumentIdentifier(self.uri)
        self.published = asyncio.Queue()
        client.protocol.fm.features[types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS] = self.published.put_nowait

    def cpu_milliseconds(self):
        """What the server has used so far. Unlike the clock, it hardly depends on what else the machine runs."""
        fields = Path(f"/proc/{self.client._server.pid}/stat").read_text().rpartition(")")[2].split()
        return 1e3 * (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def diagnostics(self):
        while (params := await self.published.get()).version != self.version or params.uri != self.uri:
            pass
        return params.diagnostics

    def replace(self, start, end, text):
        self.version += 1
        change = types.TextDocumentContentChangePartial(types.Range(start, end), text)
        document = types.VersionedTextDocumentIdentifier(self.version, self.uri)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def typing(self, line, text, request=None):
        """Types a new line, and deletes it. Gives the milliseconds for each key, and the last answer."""
        start, times = types.Position(line, 0), []
        self.replace(start, start, "    \n")
        await self.diagnostics()
        for column, key in enumerate(text, 4):
            began, at = time.perf_counter(), types.Position(line, column)
            self.replace(at, at, key)
            answer = await (request(types.Position(line, column + 1)) if request else self.diagnostics())
            times.append(1e3 * (time.perf_counter() - began))
            if request:
                await self.diagnostics()
        self.replace(start, types.Position(line + 1, 0), "")
        await self.diagnostics()
        return times, answer


async def measure(path, rounds):
    module, text = read_module(path), path.read_text(encoding="utf-8")
    functions = [module.definition(name).item for name in module.kernels] or [
        item for item, _ in module.crate.definitions if item.keyword == "fn" and item.body is not None
    ]
    largest = max(functions, key=lambda item: len(item.extent))
    line = largest.file.tokens[largest.body].span.line  # The first of its body, counted from 0.

    client = LanguageClient("benchmark", "1")
    await client.start_io(*COMMAND, "lsp")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
    client.initialized(types.InitializedParams())
    session, began = Session(client, path), time.perf_counter()
    client.text_document_did_open(
        types.DidOpenTextDocumentParams(types.TextDocumentItem(session.uri, "rust", 0, text))
    )
    await session.diagnostics()
    rows = {"opening the file": [1e3 * (time.perf_counter() - began)]}

    def hover(at):
        return client.text_document_hover_async(types.HoverParams(session.id, types.Position(at.line, 9)))

    def completion(at):
        return client.text_document_completion_async(types.CompletionParams(session.id, at))

    def hints(at):
        screen = types.Range(types.Position(max(at.line - 30, 0), 0), types.Position(at.line + 30, 0))
        return client.text_document_inlay_hint_async(types.InlayHintParams(session.id, screen))

    cpu = {}
    good = TYPED.replace("no_such_name", "3")
    cases = {
        "a key in a function: diagnostics": (line, TYPED, None, lambda found: "no_such_name" in str(found)),
        "a key, then hover": (line, good, hover, lambda found: "bool[16]" in found.contents.value),
        "a key, then completion": (
            line,
            good[:29],
            completion,
            lambda found: "lt" in [each.label for each in found],
        ),
        "a key, then a screen of inlay hints": (line, good, hints, lambda found: "bool[16]" in str(found)),
        "a key in a new const: diagnostics": (
            0,
            "const TYPED: i32 = 16;",
            None,
            lambda found: "E0" not in str(found),
        ),
    }
    for _ in range(rounds):
        for name, (where, typed, request, is_right) in cases.items():
            used = session.cpu_milliseconds()
            times, answer = await session.typing(where, typed, request)
            cpu.setdefault(name, []).append((session.cpu_milliseconds() - used) / (len(times) + 2))
            assert not module.kernels or is_right(answer), (name, answer)
            rows.setdefault(name, []).extend(times)
        began = time.perf_counter()
        subprocess.run([*COMMAND, "check", path], capture_output=True, check=bool(module.kernels))
        rows.setdefault("peer: `teenyc check`", []).append(1e3 * (time.perf_counter() - began))
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()

    peer = statistics.median(rows["peer: `teenyc check`"])
    print(f"\n{path}: {text.count(chr(10))} lines, {len(module.kernels)} kernels\n")
    print("| | Median, ms | 95th percentile | Worst | Over the peer | Mean CPU |\n|---|---|---|---|---|---|")
    for name, times in rows.items():
        median, high = statistics.median(times), sorted(times)[int(0.95 * len(times))]
        used = f"{statistics.mean(cpu[name]):.0f}" if name in cpu else ""
        print(f"| {name} | {median:.0f} | {high:.0f} | {max(times):.0f} | {median / peer:.2f} | {used} |")


def kernels_in(path):
    try:
        return len(read_module(path).kernels) if "kernel]" in path.read_text(encoding="utf-8") else 0
    except CompileError:
        return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    files = sorted(args.path.rglob("*.rs")) if args.path.is_dir() else [args.path]
    if not files or not files[0].is_file():
        parser.error(f"there is no Rust file at {args.path}")
    for path in dict.fromkeys([max(files, key=kernels_in), max(files, key=lambda each: each.stat().st_size)]):
        asyncio.run(measure(path, args.rounds))


if __name__ == "__main__":
    main()
