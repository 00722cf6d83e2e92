"""Reads the fenced examples of a page of the manual, and runs them as a reader would.

A page's examples run in order, in one folder, which starts with `examples/` and the README's `scale.rs`.

| Fence | What happens |
|---|---|
| rust | It must hold a kernel, and compile with no warning |
| python | It runs, and shares its variables with the page's later examples |
| console | Each `$` line runs in a shell. The lines under it, if any, are its output |
| text | Nothing: it is a diagram or a sketch |

An example whose first line is a comment with a file's name, such as `// main.c`, is saved as that file. A later one
with the same name is appended. Unless the file holds kernels, a later command of the page must use it.

Any other example needs one of these comments on the line before it:

| Comment | Meaning |
|---|---|
| `<!-- output -->` | The example before prints this, or raises it. `...` stands for any text |
| `<!-- tested by: PATH -->` | That test reads the example from this page |
| `<!-- not run: REASON -->` | It needs something that the tests lack, such as a GPU. It shows as a skipped test |
"""

import contextlib
import io
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import teenyc
from tests.tools import command
from tests.tools.command import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

_FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>[a-z ]+)(?:: (?P<detail>[^\n]+))? -->\n)?"
    r"(?P<indent> *)```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)
_FILE_NAME = re.compile(r"(?://|#) ([\w/]+\.\w+)\n")
_OPTIONAL_PROGRAMS = ("cargo", "cc")


class Example(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    mark: str | None = None
    detail: str | None = None

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        return (named := _FILE_NAME.match(self.code)) and named[1]


def examples_in(text, page):
    return [
        Example(
            page,
            text.count("\n", 0, found.start("code")),
            found["language"],
            re.sub(f"(?m)^{found['indent']}", "", found["code"]),
            found["mark"],
            found["detail"],
        )
        for found in _FENCE.finditer(text)
    ]


def examples_of(page):
    return examples_in(PAGES[page].read_text(encoding="utf-8"), page)


def assert_shows(example, expected, actual):
    """Lines may be wrapped and indented differently."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("..."))
    assert re.fullmatch(pattern, " ".join(actual.split())), f"{example} shows other output than:\n{actual}"


class Reader:
    """Follows one page, in the current folder."""

    def __init__(self):
        self.scope = {"__name__": __name__}
        self.missing_programs = set()
        self._saved, self._unused, self._output = set(), set(), ""
        Path("examples").symlink_to(ROOT / "examples")
        command.write("scale.rs", next(e.code for e in examples_of("README.md") if e.file == "scale.rs"))

    def follow(self, examples):
        for example, following in zip(examples, [*examples[1:], None], strict=False):
            if example.mark:
                self._check_marked(example)
            else:
                self._output = self._run(example, shows_output=following and following.mark == "output")
        assert not self._unused, f"no command uses {self._unused}"
        return self

    def _check_marked(self, example):
        match example.mark:
            case "output":
                assert_shows(example, example.code, self._output)
            case "tested by":
                test = (ROOT / example.detail).read_text(encoding="utf-8")
                assert example.page in test, f"{example.detail} does not read {example}"
            case _:
                assert example.mark == "not run" and example.detail, f"{example} has an unknown mark"

    def _run(self, example, shows_output):
        if example.language == "rust" and not (example.file or "").startswith("src/"):
            warnings = self._compile(example)
            assert shows_output or not warnings, f"{example}\n{warnings}"
            return warnings
        if example.file:
            self._unused.add(self._save(example))
            return ""
        if example.language == "python":
            return self._run_python(example, may_raise=shows_output)
        if example.language == "console":
            return self._run_commands(example)
        assert example.language == "text", f"{example} is neither run nor marked: see {__file__}"
        return ""

    def _save(self, example):
        name = example.file or f"line_{example.line}.rs"
        before = Path(name).read_text(encoding="utf-8") if name in self._saved else ""
        command.write(name, before + example.code)
        self._saved.add(name)
        return name

    def _compile(self, example):
        assert re.search(r"#\[(tiled_)?kernel\]", example.code), (
            f"{example} has no kernel, so nothing checks it"
        )
        result = command.teenyc("compile", self._save(example), "-O0", "--arch=sm_90", "--emit=ttir", "-j1")
        assert result.status == 0, f"{example}\n{result.err}"
        return result.err

    def _run_python(self, example, may_raise):
        # The blank lines give a traceback the page's own line numbers.
        code = compile("\n" * example.line + example.code, PAGES.get(example.page, example.page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, self.scope)
            except teenyc.TeenycError as error:
                if not may_raise:
                    raise
                print(f"{type(error).__name__}: {error}")
        return printed.getvalue()

    def _run_commands(self, example):
        before, *entries = re.split(r"(?m)^\$ ", example.code)
        assert not before, f"{example} does not start with a `$`"
        outputs = []
        for entry in entries:
            line, _, expected = entry.partition("\n")
            words = shlex.split(line, comments=True)
            # cargo finds what is under src/ by itself.
            self._unused -= {
                *words,
                *(n for n in self._unused if words[0] == "cargo" and n.startswith("src/")),
            }
            if words[0] in _OPTIONAL_PROGRAMS and not shutil.which(words[0]):
                self.missing_programs.add(words[0])
                continue
            status, output = _run_command(line, words)
            assert status == 0, f"{example}: {line}\n{output}"
            if expected:
                assert_shows(example, expected, output)
            outputs.append(output)
        return "".join(outputs)


def _run_command(line, words):
    if words[0] == "teenyc" and not re.search(r"[|<>&$]", line):
        status, out, err = command.teenyc(*words[1:])  # A new process would import the compiler again.
        return status, out + err
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr
