"""A crash or a stray access comes with the functions and the lines of the plugin's own code."""

import re
import shutil

import pytest
from toolchain import PLUGINS, run

import dlop

SOURCE = PLUGINS / "faulty/places.cpp"


def at(mark):
    lines = SOURCE.read_text().splitlines()
    (number,) = [i + 1 for i, line in enumerate(lines) if line.endswith(f"  // {mark}")]
    return f"at {SOURCE}:{number}"


@pytest.fixture(scope="module")
def places():
    return dlop.library.compile(SOURCE).__file__


@pytest.mark.parametrize(
    ("op", "what", "marks"),
    [
        ("null", "it died of SIGSEGV", ["first_of", "body", "null"]),
        ("strays", "it reads byte 4 of 'x'", ["strays"]),
        ("aborts", "it died of SIGABRT", ["aborts"]),
        ("exits", "it ended the process, with status 3", ["exits"]),
        ("recurses", "it died of SIGSEGV", ["deeper"]),
    ],
)
def test_a_default_build_gives_functions_and_lines(check, places, op, what, marks):
    (finding,) = check(places, op).findings
    first, *frames = finding.message.splitlines()
    assert first.startswith(what)
    if op == "recurses":  # whose stack may end on any of its lines
        frames = [frames[-1].replace("from ", "in ", 1)]
    assert len(frames) == len(marks), frames
    for frame, mark in zip(frames, marks, strict=True):
        name = "a lambda( in null)?" if mark == "body" else mark
        assert re.fullmatch(f"{'in' if mark == marks[0] else 'from'} {name}, {re.escape(at(mark))}", frame)


def test_any_path_stays_text(check, places, tmp_path):
    plugin = shutil.copy(places, tmp_path / "l'été $HOME; .so")
    assert check(plugin, "aborts").findings[0].message.endswith(f"\nin aborts, {at('aborts')}")


@pytest.mark.parametrize("option", ["--strip-debug", "--strip-all"])
def test_a_stripped_plugin_gets_advice(check, places, tmp_path, option):
    run("strip", option, places, "-o", tmp_path / "bare.so")
    message = check(tmp_path / "bare.so", "aborts").findings[0].message
    assert re.search(r"\nin bare\.so\+0x[0-9a-f]+\n", message)
    assert message.endswith("\nFor lines, build it with -g1 and do not strip it")


def test_without_addr2line_it_gives_offsets(check, places, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    message = check(places, "aborts").findings[0].message
    assert re.search(r"\nin plugin\.so\+0x[0-9a-f]+\n", message)
    assert message.endswith("install addr2line, which is a part of binutils")
