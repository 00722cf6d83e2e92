"""A package survives a kill or a full disk at any moment of its writing, and so do the files beside it."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from teenyc import load
from teenyc.ir.errors import CompileError
from teenyc.ir.packages import file_checksum
from teenyc.runtime.package import Manifest
from teenyc.tools.output import write_package
from tests.packages.mock_driver import STRICT, compiler
from tests.packages.opening import import_package
from tests.tools.command import contents, run_program, storing, succeed, teenyc, write

FOLDER = Path("build/k")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The files of two packages. `fill` stores 1 in the first, which has another kernel too, and 2 in the second."""
    folder = tmp_path_factory.mktemp("versions")
    for name, text, flags in (("old", storing(1) + storing(0, "gone"), ["--c-api"]), ("new", storing(2), [])):
        succeed(
            "compile",
            write(folder / "k.rs", text),
            "-O0",
            "--descriptors",
            "strict",
            "--rust-api",
            *flags,
            "-o",
            folder / name,
        )
    return contents(folder / "old" / "k"), contents(folder / "new" / "k")


def stored():
    Manifest(FOLDER).read_all()
    included = re.findall(r'include_bytes!\("(.*)"', (FOLDER / "lib.rs").read_text(encoding="utf-8"))
    assert included and all(file_checksum((FOLDER / name).read_bytes())[:16] in name for name in included)
    import_package(FOLDER).fill[1](y := np.zeros(1, np.int32))
    return y[0]


def is_stopped(step, stop, files):
    """Writes the package in a child, which stops before that change to the disk. False if there are fewer."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def hook(event, args):
            changes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (
                event == "open" and args[1] == "w"
            )
            if changes and next(steps) == step:
                stop()

        sys.addaudithook(hook)
        try:
            write_package(FOLDER, files)
        except CompileError as failure:
            os._exit(1 if "No space left" in str(failure) else 2)
        finally:
            os._exit(2 if sys.exc_info()[0] else int(next(steps) > step))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 2
    return status != 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("stop", "stride"), [(kill, 1), (fill_the_disk, 3)])
def test_a_stopped_rebuild_leaves_a_whole_package_and_the_next_one_tidies(versions, stop, stride):
    old, new = versions
    write_package(FOLDER, old)
    notes, seen = write(FOLDER / "notes" / "mine.txt", "mine"), []
    for step in itertools.count(0, stride):
        if not is_stopped(step, stop, new):
            break
        seen.append(stored())
        is_stopped(step // 2, stop, new)  # Recovery may be stopped too.
        assert stored() >= seen[-1]
        for files in (new, old):
            write_package(FOLDER, files)
            assert sorted(os.listdir(FOLDER)) == sorted([*files, "notes"]) and contents(FOLDER) == files
    assert seen == sorted(seen) and set(seen) == {1, 2}
    assert (notes.read_text(), os.listdir("build")) == ("mine", ["k"])


@pytest.mark.parametrize("stop", [kill, fill_the_disk])
def test_a_stopped_first_build_leaves_no_half_package(versions, stop):
    for step in itertools.count():
        if not is_stopped(step, stop, versions[1]):
            break
        assert not FOLDER.exists() or contents(FOLDER) == versions[1]
        write_package(FOLDER, versions[1])
        assert os.listdir("build") == ["k"]
        shutil.rmtree("build")
    assert step > len(versions[1])


def test_two_compiles_at_once_leave_one_whole_package(versions):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda files: write_package(FOLDER, files), versions * 8))
    assert contents(FOLDER) in versions


def test_a_full_disk_costs_load_only_its_cache_and_tuning_results(monkeypatch, tmp_path):
    def half_written(path, data, **options):
        with open(path, "wb") as file:
            file.write(b"{")
        fill_the_disk()

    source, y = write("k.rs", storing("N", generics="const N: i32")), np.zeros(1, np.int32)
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path / "cache"))
    for method in ("write_bytes", "write_text"):
        monkeypatch.setattr(Path, method, half_written)
    load(source).fill.tune(N=[5])[1](y)
    assert y[0] == 5
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    status, _, err = teenyc("compile", source, "-D", "N=1", "--emit", "ir", "--dump-dir", "dumps")
    assert status == 1 and "E0005" in err and "No space left" in err
    assert not [path for path in Path("dumps").rglob("*") if path.is_file()]


ODD = os.fsdecode(b'-the "fast" caf\xe9 on two\nlines *\\ ??\\ %s {0} $(x) <b>\\')
REACHES = """#[kernel]
fn k<T: Triton>(y: T::Pointer<i32>, n: i32) {
    let tiles = T::make_tensor_descriptor(y, &[n], &[1], &[4], None);
    T::store_tensor_descriptor(tiles, &[0], T::arange(0, 4));
}"""


def test_a_file_s_name_stays_text_wherever_it_is_written(monkeypatch):
    source = write(f"{ODD}.rs", REACHES).absolute()
    succeed("compile", source, "-O0", "--c-api", "--arch", "sm_90", "--dump-dir", "dumps")
    (folder,) = Path("build").iterdir()
    assert folder.name.isidentifier()
    assert json.loads((folder / "manifest.json").read_bytes())["source"] == source.name
    assert source.name in succeed("inspect", folder).out
    run_program(compiler(), *STRICT, "-std=c99", "-fsyntax-only", *folder.glob("*.c"))
    succeed("report", source, "-O0")
    assert "<b>" not in Path("report.html").read_text(encoding="utf-8")
    monkeypatch.setenv("TEENYC_VERIFY", "1")
    for kernel in (import_package(folder).k, load(source).k, load(source).k):
        kernel[1](y := np.zeros(4, np.int32), 4)
        assert y.tolist() == [0, 1, 2, 3]
        with pytest.raises(Exception, match="reaches past `y`") as refusal:
            kernel[1](y, 5)
        assert source.name in str(refusal.value)
