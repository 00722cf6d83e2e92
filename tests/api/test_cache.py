"""The disk cache. Kernels are compiled for a named architecture, which needs no GPU."""

import errno
import hashlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import teenyc
from teenyc import cache
from teenyc.driver import Job
from teenyc.runtime.arguments import check_request
from tests.runtime.samples import run_python

MAIN = """
mod settings;
use settings::*;

#[kernel]
fn fill<T: Triton, D: Num, const BLOCK: i32>(y: T::Pointer<D>) {
    let at = T::arange(0, BLOCK);
    T::store(y.add_offsets(at), T::cast::<i32, D>(at * 0 + VALUE, None, false));
}
"""


def write_sources(folder, value=1):
    (folder / "settings.rs").write_text(f"pub const VALUE: i32 = {value};")
    (folder / "main.rs").write_text(MAIN)
    return folder / "main.rs"


def image_of(kernel, arch=90, dtype=np.int32, skew=0, **settings):
    """A digest of the cubin that a launch would get."""
    named = {"y": np.zeros(2048, dtype)[skew:], "BLOCK": 1024} | settings
    call = check_request(kernel._signature, 1, named, ()).call({})
    (binary,) = kernel._code.variant(call.config, call.leaves(132), arch).binaries
    return hashlib.sha256(binary.image).hexdigest()


def value_from(source):
    teenyc.load(source).fill[1](y := np.zeros(1, np.int32), BLOCK=1)
    return y[0]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path / "cache"))
    return write_sources(tmp_path)


@pytest.fixture
def is_compiled(source, monkeypatch):
    """Whether a newly loaded kernel needs the compiler."""
    jobs, compile_job = [], Job.compile
    monkeypatch.setattr(Job, "compile", lambda job, judge: jobs.append(job) or compile_job(job, judge))

    def check(options=None, **launch):
        jobs.clear()
        image_of(teenyc.load(source, **options or {}).fill, **launch)
        return bool(jobs)

    return check


def test_whatever_shapes_the_binary_is_in_the_key(is_compiled):
    cases = [
        {},
        {"arch": 80},
        {"dtype": np.float32},
        {"skew": 1},
        {"BLOCK": 512},
        {"num_warps": 2},
        {"num_stages": 1},
    ]
    options = {
        "optimize": False,
        "flatten_loops": "never",
        "descriptors": "pointers",
        "sanitize": True,
        "deterministic": True,
        "disable": ["align_accesses"],
    }
    cases += [{"options": dict([option])} for option in options.items()]
    assert [case for case in cases if not is_compiled(**case)] == []
    assert [case for case in cases if is_compiled(**case)] == []


def test_the_text_its_modules_and_the_environment_are_in_the_key(source, is_compiled, monkeypatch):
    assert is_compiled()
    source.write_text(MAIN.replace("+ VALUE", "- VALUE"))
    assert is_compiled()
    write_sources(source.parent, 2)
    assert (is_compiled(), value_from(source)) == (True, 2)
    write_sources(source.parent, 1)
    assert (is_compiled(), value_from(source)) == (False, 1)
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert is_compiled()


def test_a_module_file_that_appears_and_takes_precedence(source):
    (source.parent / "settings").mkdir()
    source.with_name("settings.rs").rename(source.parent / "settings" / "mod.rs")
    assert image_of(teenyc.load(source).fill) and value_from(source) == 1
    write_sources(source.parent, 2)
    assert value_from(source) == 2


def test_every_source_file_of_the_compiler_is_in_the_key(monkeypatch):
    seen = []
    monkeypatch.setattr(cache, "_stamps", lambda folder: seen.append(folder.resolve()))
    cache._installation.__wrapped__()
    for package in ("driver", "ir", "frontend", "passes", "backend"):
        folder = Path(__import__(f"teenyc.{package}", fromlist=["_"]).__file__).resolve().parent
        assert {path.parent for path in folder.rglob("*.py")} <= set(seen)
    assert any(folder.name == "_C" for folder in seen)


def test_a_module_with_a_bom_and_crlf_is_recognised(source, is_compiled):
    source.with_name("settings.rs").write_bytes("\ufeff// é\r\npub const VALUE: i32 = 1;\r\n".encode())
    assert is_compiled()
    assert "_parsed" not in vars(teenyc.load(source).fill._code.file)


def test_a_module_that_changes_after_loading_is_never_mixed_in(source):
    parsed, unparsed = teenyc.load(source).fill, teenyc.load(source).fill
    write_sources(source.parent, 2)
    parsed[1](y := np.zeros(1, np.int32), BLOCK=1)
    assert (y[0], value_from(source)) == (1, 2)
    with pytest.raises(teenyc.TeenycError, match="has changed since it was loaded"):
        unparsed[1](y, BLOCK=1)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_costs_one_recompile(source, is_compiled, damage):
    expected = image_of(teenyc.load(source).fill)
    for _, _, path in cache.files():
        path.write_bytes(damage(path.read_bytes()))
    assert [is_compiled(), is_compiled()] == [True, False]
    assert image_of(teenyc.load(source).fill) == expected


def test_foreign_entries_are_ignored(source):
    cache.write("ours", "entry", cache.Entry("right", [b"a", b"", b"bc"]))
    cache.write("theirs", "entry", cache.Entry("wrong"))
    folder = cache.entries_folder()
    (folder / "theirs" / "entry").rename(folder / "ours" / "copied")
    (folder / "ours" / "notes.txt").write_text("hello")
    (folder / "ours" / "subfolder").mkdir()
    assert list(cache.read("ours")) == [cache.Entry("right", [b"a", b"", b"bc"])]


def test_a_folder_that_cannot_be_made(source, is_compiled, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(source))
    assert [is_compiled(), is_compiled()] == [True, True]


@pytest.mark.parametrize("reason", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_keeps_what_it_has(is_compiled, monkeypatch, reason):
    def write_some(path, data):
        if reason == errno.ENOSPC:
            path.touch()
        fail()

    def fail(*args):
        raise OSError(reason, os.strerror(reason))

    assert is_compiled()
    before = {path for _, _, path in cache.files()}
    monkeypatch.setattr(Path, "write_bytes", write_some)
    monkeypatch.setattr(os, "utime", fail)
    assert [is_compiled(), is_compiled(BLOCK=8), is_compiled(BLOCK=8)] == [False, True, True]
    assert {path for _, _, path in cache.files()} == before


def test_the_size_limit_evicts_what_was_used_longest_ago(source, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_LIMIT_MB", "1")
    for index in range(8):
        cache.write(f"group{index}", "entry", cache.Entry(index, [bytes(300_000)]))
        os.utime(cache.entries_folder() / f"group{index}" / "entry", (index, index))
        assert list(cache.read("group0"))
    assert sorted(os.listdir(cache.entries_folder())) == ["group0", "group6", "group7"]
    monkeypatch.setenv("TEENYC_CACHE_LIMIT_MB", "lots")
    with pytest.raises(teenyc.TeenycError, match="TEENYC_CACHE_LIMIT_MB must be a number"):
        teenyc.load(source)


# Forking spares eight imports of Triton. Each child is killed just before or in the middle of one of its writes.
_CROWD = """
import json, os, random, signal, sys
from pathlib import Path
import teenyc, teenyc.backend.triton.compiler, teenyc.frontend.module
from tests.api.test_cache import BLOCKS, image_of

def work(rank):
    rng, write = random.Random(rank), Path.write_bytes

    def write_or_die(path, data):
        if rank % 2 and rng.random() < 0.6:
            write(path, data[: rng.randrange(len(data))])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(path, data)

    Path.write_bytes = write_or_die
    kernel = teenyc.load(sys.argv[1]).fill
    images = {block: image_of(kernel, BLOCK=block) for block in rng.sample(BLOCKS, len(BLOCKS))}
    os.write(1, json.dumps([images[block] for block in BLOCKS]).encode() + b"\\n")

children = [os.fork() or (work(rank), os._exit(0)) for rank in range(8)]
print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]))
"""
BLOCKS = [32, 64, 128, 256]


def test_eight_processes_share_a_cold_cache_while_some_are_killed(source, monkeypatch, tmp_path):
    *survivors, codes = map(json.loads, run_python(_CROWD, source, OPENBLAS_NUM_THREADS=1).splitlines())
    assert set(codes) == {0, -signal.SIGKILL} and len(survivors) == codes.count(0) >= 4
    afterwards = [image_of(teenyc.load(source).fill, BLOCK=block) for block in BLOCKS]
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path / "other"))
    expected = [image_of(teenyc.load(source).fill, BLOCK=block) for block in BLOCKS]
    assert len(set(expected)) == len(BLOCKS)
    assert [*survivors, afterwards] == [expected] * (len(survivors) + 1)
