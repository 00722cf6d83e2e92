"""Every example in the manual runs, or is marked with the reason why not. `examples.py` has the convention."""

import functools
import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from tests.manual.examples import PAGES, Reader, examples_in, examples_of
from tests.packages.mock_driver import build_mock
from tests.tools.command import ROOT

EXAMPLES = [example for page in PAGES for example in examples_of(page)]


def is_benchmark(example):
    return example.language == "console" and all(
        line.startswith("$ python -m benchmarks.") for line in example.code.splitlines()
    )


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    library = build_mock(tmp_path_factory.mktemp("driver"))
    library.with_name("libcuda.so").symlink_to(library)
    return library.parent


@pytest.fixture
def reader(tmp_path, monkeypatch, mock_driver):
    """C programs get Triton's copy of cuda.h, and `-lcuda` links them to the mock driver."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    monkeypatch.setenv("CPATH", str(headers))
    monkeypatch.setenv("LIBRARY_PATH", str(mock_driver))
    monkeypatch.setenv("LD_RUN_PATH", str(mock_driver))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CARGO_NET_OFFLINE", "true")
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    yield Reader()
    for package in tmp_path.glob("build/*"):
        sys.modules.pop(package.name, None)


@pytest.mark.filterwarnings(r"ignore:warning\[W0001\]")  # debugging.md shows a race.
@pytest.mark.parametrize("page", dict.fromkeys(example.page for example in EXAMPLES))
def test_the_examples_of(page, reader, monkeypatch):
    if "torch.compile(" in PAGES[page].read_text(encoding="utf-8"):
        import torch

        # Inductor would take longer than all the other examples together.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    reader.follow([example for example in examples_of(page) if not is_benchmark(example)])
    if reader.missing_programs:
        pytest.skip(f"the other examples passed, but some need {', '.join(reader.missing_programs)}")


@pytest.mark.parametrize("example", [each for each in EXAMPLES if each.mark == "not run"], ids=str)
def test_an_example_that_cannot_run_here(example):
    pytest.skip(example.detail)


def test_each_benchmark_command_names_a_module_and_known_flags():
    """They take minutes, and most need a GPU."""
    lines = [line for example in EXAMPLES if is_benchmark(example) for line in example.code.splitlines()]
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "benchmarks").rglob("*.py"))
    assert lines
    for line in lines:
        path = ROOT / line.split()[3].replace(".", "/")
        assert (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).exists(), line
        for flag in re.findall(r"--[\w-]+", line):
            assert f'"{flag}"' in source, line


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```toml\na = 1\n```", "neither run nor marked"),
        ("```\nplain\n```", "neither run nor marked"),
        ("- In a list:\n\n  ```c\n  int a;\n  ```", "neither run nor marked"),
        ("```c\n// main.c\nint a;\n```", "no command uses"),
        ("```rust\nfn helper() {}\n```", "has no kernel"),
        ("```rust\n#[kernel]\nfn k<T: Triton>() { missing; }\n```", "missing"),
        ("```console\n$ teenyc check absent.rs\n```", "absent.rs"),
        ("```console\n$ echo one\ntwo\n```", "other output"),
        ("```python\nprint(1)\n```\n<!-- output -->\n```text\n2\n```", "other output"),
        ("<!-- not run -->\n```python\n1\n```", "unknown mark"),
        ("<!-- tested by: tests/conftest.py -->\n```lua\nx = 1\n```", "does not read"),
    ],
)
def test_a_wrong_or_unmarked_example_fails(text, complaint, reader):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(examples_in(text, "page.md"))
