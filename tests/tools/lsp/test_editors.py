"""The manual's set-up lines, and a session in a real editor."""

import json
import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from teenyc.frontend.module import parse_module
from teenyc.tools.lsp.settings import instance_of, read_settings
from tests.tools.command import COMMAND, ROOT, SCALE, run_program, write

BLOCKS = dict(
    re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/editors.md").read_text(encoding="utf-8"), re.DOTALL)
)


@pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim")
def test_a_session_in_headless_neovim(tmp_path):
    text = SCALE.replace("value * factor", "/* é😀 */ value * factor")
    write("kernel.rs", text)
    write("setup.lua", BLOCKS["lua"])
    write("bin/teenyc", f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n').chmod(0o755)
    folders = {f"XDG_{name}_HOME": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA", "STATE")}
    environment = os.environ | folders | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    script = shutil.copy(Path(__file__).with_name("neovim.lua"), "session.lua")
    run_program("nvim", "--headless", "--clean", "-n", "-c", f"luafile {script}", env=environment)
    seen = json.loads(Path("seen.json").read_text(encoding="utf-8"))
    assert "failure" not in seen, seen
    assert (seen["marked"], seen["text"]) == ("valeu", text)
    assert "did you mean `value`?" in seen["message"]
    assert "let value: f32[128]" in seen["hover"]


def test_the_settings_for_helix_give_a_const_its_value():
    settings, problems = read_settings(tomllib.loads(BLOCKS["toml"])["language-server"]["teenyc"]["config"])
    assert not problems
    assert instance_of(parse_module(SCALE).signature("scale"), settings).bindings == {
        "D": "f32",
        "BLOCK": 128,
    }
