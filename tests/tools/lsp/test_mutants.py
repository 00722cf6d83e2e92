"""However the project's own kernels are cut or mutated, neither the parser nor the server crashes or hangs.

`python -m tests.tools.lsp.test_mutants COUNT [FOLDER]` tries more, on the kernels of any folder.
"""

import contextlib
import random
import re
import signal
import sys
from pathlib import Path

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from teenyc.frontend.crate import make_source
from teenyc.frontend.lexer import TokenFile
from teenyc.frontend.module import Module
from teenyc.frontend.parser import body_of, header_of
from teenyc.frontend.syntax import Mended
from teenyc.ir.diagnostics import Source
from teenyc.ir.errors import CompileError
from teenyc.tools.check import check_instance
from teenyc.tools.lsp.diagnostics import check_everything
from teenyc.tools.lsp.hover import Draft
from teenyc.tools.lsp.navigation import Refusal
from teenyc.tools.lsp.server import REQUESTS
from teenyc.tools.lsp.settings import Settings, instance_of
from teenyc.tools.lsp.workspace import Document, Workspace
from tests.frontend.test_recovery import SOURCES
from tests.tools.lsp.editor import offset_of, position_of

MOST_CPU_SECONDS = 60
STRANGERS = re.findall(
    "[^ ]+",
    "( ) [ ] { } < > ; , . :: : = => -> .. | & # #[ ! \" ' /* */ // /// \\ \r \n é 😀 x 0 1.5 T #[kernel] "
    "let fn if else for in match mod use impl struct const self Self where pub return",
)


def mutated(text, rng):
    """The new text, and where it was changed."""
    tokens = [match.span() for match in re.finditer(r"\w+|\S", text)] or [(0, 0)]
    (start, end), other = rng.choice(tokens), slice(*rng.choice(tokens))
    line_end = (text + "\n").index("\n", start)
    stop, new = rng.choice(
        [
            (len(text), ""),
            (line_end, ""),
            (start + rng.randrange(200), ""),
            (end, ""),
            (end, text[other]),
            (end, rng.choice(STRANGERS)),
            (start, " ".join(rng.choices(STRANGERS, k=rng.randint(1, 3))) + " "),
            (start, text[other.start : other.start + rng.randrange(200)]),
        ]
    )
    return text[:start] + new + text[stop:], start


def requests_at(uri, text, offset):
    """One of each kind."""
    id_, at = types.TextDocumentIdentifier(uri), position_of(text, min(offset, len(text)))
    whole = types.Range(types.Position(0, 0), position_of(text, len(text)))
    special = {
        types.TEXT_DOCUMENT_INLAY_HINT: {"range": whole},
        types.TEXT_DOCUMENT_CODE_ACTION: {"range": whole, "context": types.CodeActionContext([])},
        types.TEXT_DOCUMENT_REFERENCES: {"position": at, "context": types.ReferenceContext(True)},
        types.TEXT_DOCUMENT_RENAME: {"position": at, "new_name": "fresh"},
        types.TEXT_DOCUMENT_DOCUMENT_SYMBOL: {},
    }
    for method in REQUESTS:
        yield (
            method,
            types.METHOD_TO_TYPES[method][2](text_document=id_, **special.get(method, {"position": at})),
        )


@contextlib.contextmanager
def without_hanging():
    def give_up(*_):
        pytest.fail("it hangs")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def diagnostics(workspace, document):
    workspace.update(document)
    return next(filter(None, check_everything(workspace))).diagnostics


def compiles(path, text):
    """With a parser that stops at its first error."""
    try:
        module = Module(make_source(text, path.name, str(path)), path)
        for name in module.kernels:
            check_instance(module, name, instance_of(module.signature(name), Settings()).bindings)
    except CompileError:
        return False
    return True


def examine(workspace, path, text, offsets):
    document = Document(path.as_uri(), text, 1)
    found = diagnostics(workspace, document)
    for each in found:
        assert "internal error" not in each.message, each.message
        assert offset_of(text, each.range.start) <= offset_of(text, each.range.end)
    assert found == diagnostics(Workspace(), document), "a result was reused though its text had changed"
    has_errors = any(each.severity == types.DiagnosticSeverity.Error for each in found)
    assert has_errors or compiles(path, text), "recovery lost an error"
    for offset in offsets:
        for method, params in requests_at(document.uri, text, offset):
            with contextlib.suppress(Refusal):
                answer = REQUESTS[method][0](workspace, document, params)
                assert not isinstance(answer, Draft) or answer.sections or answer.optimiser
    return has_errors


def try_mutants(sources, seed):
    """Edits one file three times over, as someone typing would. Tells of each version whether it has errors."""
    rng, workspace = random.Random(seed), Workspace()
    text = (path := rng.choice(sources)).read_text(encoding="utf-8")
    for _ in range(3):
        text, place = mutated(text, rng)
        with without_hanging():
            yield examine(
                workspace, path, text, [place, place + rng.randrange(12), rng.randrange(len(text) + 1)]
            )


def parses(sources, seed):
    """The parser alone is quick enough for many more mutants, and worse ones."""
    rng = random.Random(seed)
    text = rng.choice(sources).read_text(encoding="utf-8")
    for _ in range(rng.randint(1, 8)):
        text, _ = mutated(text, rng)
    outcomes = []
    for recovers in (True, False):
        try:
            with without_hanging():
                module = Module(make_source(text, "k.rs", "k.rs"), recovers=recovers)
                functions = [item for item, _ in module.crate.definitions if item.keyword == "fn"]
                nodes = [
                    node
                    for item in functions
                    for tree in (header_of(item), body_of(item))
                    for node in tree.walk()
                ]
            outcomes.append(not module.file_errors and not any(isinstance(node, Mended) for node in nodes))
        except CompileError:
            outcomes.append(False)
    assert outcomes[0] == outcomes[1], "recovery changes what counts as an error"
    return outcomes[0]


def lexed(text, earlier=None):
    try:
        file = TokenFile(Source("k.rs", "k.rs", text), recovers=True, earlier=earlier)
    except CompileError as failure:
        return None, failure.diagnostics
    tokens = [(token.kind, token.text, token.start, token.file is file) for token in file.tokens]
    return file, (tokens, file.docs, file.closer, file.errors)


def test_lexing_only_what_changed_gives_the_same_tokens(count=40):
    rng = random.Random(0)
    for _ in range(count):
        file, _ = lexed(text := rng.choice(SOURCES).read_text(encoding="utf-8"))
        for _ in range(4):
            text, _ = mutated(text, rng)
            file, found = lexed(text, file)
            assert found == lexed(text)[1]


def test_mutants_are_parsed_without_a_crash_or_a_hang():
    assert {parses(SOURCES, seed) for seed in range(100)} == {True, False}


def test_mutants_are_analysed_without_a_crash_or_a_hang():
    assert {outcome for seed in range(8) for outcome in try_mutants(SOURCES, seed)} == {True, False}


@pytest.mark.asyncio(loop_scope="session")
async def test_the_server_answers_every_request_on_a_mutant(edit, client):
    rng = random.Random(0)
    for path in rng.sample(SOURCES, 6):
        file = edit(path.read_text(encoding="utf-8"), path.name)
        text, place = mutated(file.text, rng)
        file.replace(file.text, text)
        assert not any("internal error" in each.message for each in await file.diagnostics())
        for method, params in requests_at(file.uri, text, place):
            try:
                await client.protocol.send_request_async(method, params)
            except JsonRpcException as failure:
                assert failure.code == types.LSPErrorCodes.RequestFailed, failure


if __name__ == "__main__":
    files = sorted(Path(sys.argv[2]).resolve().rglob("*.rs")) if sys.argv[2:] else SOURCES
    outcomes = []
    test_lexing_only_what_changed_gives_the_same_tokens(int(sys.argv[1]) // 4)
    for seed in range(int(sys.argv[1]) // 13):
        print(f"seed {seed}", end="\r", flush=True)
        outcomes += try_mutants(files, seed)
        outcomes += [not parses(files, 10 * seed + each) for each in range(10)]
    print(f"{len(outcomes)} mutants, {sum(outcomes)} with errors, and no crash")
