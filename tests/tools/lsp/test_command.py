import json
import subprocess
import sys

from tests.tools.command import MATMUL, teenyc


def test_without_pygls_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    result = teenyc("lsp")
    assert result.status == 1
    assert "pip install 'teenyc[lsp]'" in result.err


def test_a_session_in_utf_8_imports_neither_backend():
    """With no client library, to see the bytes. The file has no path, as a new one in an editor has none."""
    text = MATMUL.read_text().replace("for step", "/* é😀 */ for step")
    line = text[: text.index("for step")].count("\n")
    document, position = {"uri": "untitled:1"}, {"line": line, "character": len("    /* é😀 */ ".encode())}
    opened = {**document, "languageId": "rust", "version": 1, "text": text}
    messages = [
        {
            "id": 1,
            "method": "initialize",
            "params": {"capabilities": {"general": {"positionEncodings": ["utf-8"]}}},
        },
        {"method": "initialized", "params": {}},
        {"method": "textDocument/didOpen", "params": {"textDocument": opened}},
        {"id": 2, "method": "textDocument/hover", "params": {"textDocument": document, "position": position}},
    ]
    program = """import sys; from teenyc.tools.main import main; main(["lsp", "--stdio"])
heavy = [name for name in sys.modules if name.startswith(("teenyc.backend", "triton", "llvmlite", "torch"))]
sys.exit(str(heavy) if heavy else 0)"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        for message in messages:
            body = json.dumps({"jsonrpc": "2.0", **message}).encode()
            server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        server.stdin.flush()
        answer = {}
        while answer.get("id") != 2:
            headers = dict(each.split(b": ") for each in iter(lambda: server.stdout.readline().strip(), b""))
            answer = json.loads(server.stdout.read(int(headers[b"Content-Length"])))
        server.stdin.close()
        assert server.wait(60) == 0
    assert answer["result"]["range"]["start"] == position
    assert "Passes that changed the kernel" in answer["result"]["contents"]["value"]
