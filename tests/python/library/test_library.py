import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dlop
from dlop._cli import main

ROOT = Path(__file__).resolve().parents[3]
BASICS = (ROOT / "examples/basics/basics.c").read_text()
THREE = np.array([3.0])


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A plugin named for the test, whose `square` adds the BIAS of a header."""
    monkeypatch.setenv("DLOP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CFLAGS", "-O0")
    folder = tmp_path / "-é x,y"
    folder.mkdir()
    (folder / "bias.h").write_text("#define BIAS 0\n")
    text = BASICS.replace('"basics"', f'"{tmp_path.name}"').replace("IN(0) * IN(0)", "IN(0) * IN(0) + BIAS")
    (folder / "-op.c").write_text('#include "bias.h"\n' + text, encoding="utf-8-sig", newline="\r\n")
    return folder / "-op.c"


def test_compile_follows_edits_and_flags(source, monkeypatch):
    first = dlop.library.compile(source)
    assert dlop.library.compile(source.parent) is first
    source.with_name("bias.h").write_text("#define BIAS 1\n")
    second = dlop.library.compile(source)
    assert (first.square(THREE), second.square(THREE)) == (9, 10)
    source.with_name("bias.h").write_text("#define BIAS 0\n")
    assert dlop.library.compile(source) is first
    monkeypatch.setenv("CFLAGS", "-O0 -g")
    assert dlop.library.compile(source) is not first


def test_every_path_to_a_folder_gives_one_library(source, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(source.parent)
    first = dlop.library.compile(source)
    for path in link, link / source.name, tmp_path / "cache/../link":
        assert dlop.library.compile(path) is first


def test_a_library_holds_its_ops_and_their_names(basics, bindings):
    assert "square" in basics and all(op in basics for op in basics)
    assert "square" not in bindings and basics.square not in bindings


@pytest.mark.parametrize("name", ["-o.c", "a\"b'$(touch x)`touch x`;*\\.c", "a\n#error b.c"])
def test_a_file_s_name_stays_text(source, monkeypatch, name):
    folder = source.parent.rename(source.parent.with_name("@end*"))
    monkeypatch.chdir(folder)
    Path(source.name).rename(name)
    before = set(Path().iterdir())
    assert dlop.library.compile(name).square(THREE) == 9
    assert main(["build", "-o", "@y.so", f"./{name}"]) == 0
    assert set(Path().iterdir()) == before | {Path("@y.so")}


def test_a_name_that_a_compiler_would_read_options_from_is_refused(source):
    renamed = source.rename(source.with_name("@x.c"))
    for path in renamed, renamed.parent:
        with pytest.raises(dlop.Error, match=r"@x\.c': compilers take @NAME for a file of options"):
            dlop.library.compile(path)


def test_a_plugin_exports_only_its_entry(plugin):
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", "-j", plugin("intgemm").__file__], text=True
    )
    assert symbols.split() == ["dlop_plugin_entry"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int x = ;", r"-op\.c:1:"),
        ('#include "absent.h"', r"absent\.h"),
        ("int x;", "a plugin needs DLOP_LIBRARY"),
        ("int absent(void); int dlop_plugin_entry(void) { return absent(); }", "undefined.*absent"),
    ],
)
def test_a_failed_compile_says_why_and_leaves_nothing(source, tmp_path, text, message):
    source.write_text(text)
    with pytest.raises(dlop.Error, match=message):
        dlop.library.compile(source)
    assert not list(tmp_path.glob("cache/plugins/*"))


@pytest.mark.parametrize(
    ("code", "warning"),
    [("int forgot(void) {}", "return-type"), ("float* cast(int* p) { return p; }", "incompatible-pointer")],
)
def test_the_compilers_warnings_are_passed_on(source, monkeypatch, code, warning):
    monkeypatch.setenv("CFLAGS", "-O0 -Wno-error=incompatible-pointer-types")
    with source.open("a") as file:
        file.write(code)
    with pytest.warns(UserWarning, match=rf"-op\.c:\d+:.*{warning}"):
        assert dlop.library.compile(source).square(THREE) == 9


def test_a_fault_found_at_load_names_the_source(source):
    source.write_text(BASICS.replace("nonzero(x: T[N])", "nonzero(x: float[N])"))
    with pytest.raises(
        dlop.Error, match=f"^cannot load '{re.escape(str(source))}': the signature of 'nonzero'"
    ):
        dlop.library.compile(source)


def test_bad_paths_and_compilers(source, monkeypatch):
    for path, message in (
        (source.with_name("x.c"), "no such file"),
        (source.with_name("bias.h"), "expected a"),
    ):
        with pytest.raises(dlop.Error, match=message):
            dlop.library.compile(path)
    for path in "", "a\0b", 3, source, source.with_name("x.so"):
        with pytest.raises(dlop.Error):
            dlop.library.load(path)
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(dlop.Error, match="cannot run 'absent-cc'"):
        dlop.library.compile(source)


def test_the_cache_is_private_and_expires(source, tmp_path):
    cache = tmp_path / "cache/plugins"
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    with pytest.raises(dlop.Error, match="only you can write to"):
        dlop.library.compile(source)
    cache.chmod(0o700)
    interrupted, foreign = cache / "building-abcd1234", cache / "notes"
    for folder in interrupted, foreign:
        folder.mkdir()
        os.utime(folder, (0, 0))
    entry = Path(dlop.library.compile(source).__file__).parent
    assert set(cache.iterdir()) == {entry, foreign}


def test_a_new_cache_is_closed_to_others_and_another_user_s_is_refused(source, tmp_path, monkeypatch):
    mask = os.umask(0)
    try:
        dlop.library.compile(source)
    finally:
        os.umask(mask)
    for folder in tmp_path / "cache", tmp_path / "cache/plugins":
        assert folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(dlop.Error, match="only you can write to"):
        dlop.library.compile(source)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_entry_is_made_again(source, tmp_path, kept):
    code = "import dlop, numpy, sys; print(dlop.library.compile(sys.argv[1]).square(numpy.float64(3)))"
    subprocess.check_output([sys.executable, "-c", code, source])
    (plugin,) = tmp_path.glob("cache/plugins/*/plugin.so")
    os.truncate(plugin, int(plugin.stat().st_size * kept))
    assert dlop.library.compile(source).square(THREE) == 9


def test_processes_share_a_cache(source, tmp_path):
    code = "import dlop, numpy, sys; print(dlop.library.compile(sys.argv[1]).square(numpy.float64(3)))"
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(subprocess.check_output, [[sys.executable, "-c", code, source]] * 3)
    assert set(outputs) == {b"9.0\n"}
    assert len(list(tmp_path.glob("cache/plugins/*"))) == 1


def test_another_file_cannot_take_a_name(basics, tmp_path):
    assert dlop.library.load(basics.__file__) is basics
    rival = shutil.copy(basics.__file__, tmp_path / "rival.so")
    with pytest.raises(dlop.Error) as raised:
        dlop.library.load(rival)
    assert str(rival) in str(raised.value)
    assert basics.__file__ in str(raised.value)


def test_the_demo_learns():
    output = subprocess.check_output([sys.executable, ROOT / "examples/digits/train.py"], text=True)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 95
