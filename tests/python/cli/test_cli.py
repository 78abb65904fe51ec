import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dlop
from dlop._cli import main

BASICS = Path(__file__).resolve().parents[3] / "examples/basics"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float32(5))


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "dlop", *arguments], text=True)


def test_build_replaces_by_rename_and_only_on_success(capsys):
    plugin = Path("-é b.so")
    plugin.write_text("old")
    Path("bad.c").write_text("int x = ;")
    assert main(["build", "bad.c", "-o", f"./{plugin}"]) == 1
    assert "bad.c:1:" in capsys.readouterr().err
    assert main(["build", "bad.c", "-o", "bad.c"]) == 1
    assert "it is one of the sources" in capsys.readouterr().err
    with plugin.open() as held:
        assert main(["build", str(BASICS), "-o", f"./{plugin}"]) == 0
        assert held.read() == "old"
    assert sorted(path.name for path in Path().iterdir()) == [plugin.name, "bad.c", "x.npy"]
    assert "add(a: T[...], b: T[...])" in command("inspect", f"./{plugin}")


def test_build_shows_the_compilers_warnings(capsys):
    Path("w.c").write_text("int dlop_plugin_entry(void) {}")
    assert main(["build", "w.c", "-o", "w.so"]) == 0
    assert "return-type" in capsys.readouterr().err


def test_version():
    assert command("--version") == f"dlop {dlop.__version__}\n"


def test_an_option_is_spelled_in_full(basics, capsys):
    for words in ["--vers"], ["inspect", basics.__file__, "--js"]:
        with pytest.raises(SystemExit) as raised:
            main(words)
        assert (raised.value.code, capsys.readouterr().out) == (2, "")


def test_inspect_json(basics, capsys):
    assert main(["inspect", basics.__file__, "--json"]) == 0
    library = json.loads(capsys.readouterr().out)
    square = library["ops"][0]
    assert (library["name"], square["name"], square["backward"]) == ("basics", "square", "square_backward")
    assert (square["inputs"][0]["dtypes"], square["outputs"][0]["reuses"]) == (["f32", "f64"], 0)


def test_run_reads_any_order(basics):
    x = np.arange(6.0).reshape(2, 3)
    np.save("a.npy", np.asfortranarray(x))
    np.save("b.npy", x.astype(">f8"))
    assert main(["run", basics.__file__, "add", "a.npy", "b.npy", "-o", "sum"]) == 0
    assert np.array_equal(np.load("sum"), 2 * x)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_that_is_replaced_keeps_its_access(basics, mode):
    target = Path("y.npy")
    target.touch()
    # Only root may give a file away, but anyone may choose among their own groups.
    owners = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(target, *owners)
    target.chmod(mode)
    os.utime(target, (0, 0))
    assert main(["run", basics.__file__, "square", "x.npy", "-o", "y.npy"]) == 0
    status = target.stat()
    assert (np.load(target), status.st_mode & 0o777, status.st_uid, status.st_gid) == (25, mode, *owners)
    assert status.st_mtime > 0


def test_run_reads_a_pipe(basics):
    x = np.arange(100_000.0)
    np.save("a.npy", x)
    run = [sys.executable, "-m", "dlop", "run", basics.__file__, "square", "/dev/stdin", "-o", "y.npy"]
    subprocess.run(run, input=Path("a.npy").read_bytes(), check=True)
    assert np.array_equal(np.load("y.npy"), x * x)


@pytest.mark.parametrize("output", ["loop", "loop/y"])
def test_an_output_behind_a_loop_of_links_is_refused(basics, capsys, output):
    Path("loop").symlink_to("loop")
    for arguments in ["run", basics.__file__, "square", "x.npy"], ["build", str(BASICS)]:
        assert main([*arguments, "-o", output]) == 1
        assert f"cannot write '{output}': Too many levels of symbolic links" in capsys.readouterr().err


def test_run_with_attributes_several_outputs_and_mut(bindings):
    run = ["run", bindings.__file__]
    settings = ["-ai=-3", "-ab=True", "-as=a=b,c", "-ad=f16", "-aints=[4, 5]", "-afloats=", "-astrs=a,bc"]
    assert main([*run, "attributes", *settings, "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [-3, 0.5, 1, 5, 16, 9, 0, 0, 3]
    assert main([*run, "split", "x.npy", "-o", "up.npy", "down.npy"]) == 0
    assert main([*run, "reverse", "up.npy", "down.npy", "-o", "a.npy", "-o", "b.npy"]) == 0
    assert (np.load("a.npy"), np.load("b.npy")) == (4, 6)
    np.save("n.npy", np.uint8([1]))
    assert main([*run, "increment", "n.npy", "-o", "m.npy"]) == 0
    assert (np.load("n.npy"), np.load("m.npy")) == (1, 2)


def test_run_with_several_lists_counted_outputs_and_none(plugin, capsys):
    run = ["run", plugin("real").__file__]
    x = np.arange(6, dtype="f")
    for name, array in {"a": x, "b": x.reshape(2, 3), "i": x.astype("i"), "j": np.ones((2, 3), "i")}.items():
        np.save(name, array)
    assert main([*run, "mix", "a.npy", "b.npy", "x.npy", "i.npy", "j.npy", "-", "-o", *"vwtyz"]) == 0
    expected = 5 * x * x, 5 * x.reshape(2, 3), 30, -x, -x.reshape(2, 3)
    assert all(np.array_equal(np.load(name), each) for name, each in zip("vwtyz", expected, strict=True))
    assert main([*run, "mix", "a.npy", "x.npy", "i.npy", "-o", *"vtw"]) == 1
    assert "takes 2 inputs, and as many for each of its lists (xs, counts); got 3" in capsys.readouterr().err
    assert main([*run, "sgd", "a.npy", "a.npy", "-alr=2", "-o", "w"]) == 0
    assert np.array_equal(np.load("w"), -x)
    assert main([*run, "total", "-o", "t"]) == 0
    assert np.load("t") == 0
    assert main([*run, "split", "a.npy", "-asizes=1,5", "-o", "y", "z"]) == 0
    assert (np.load("y").tolist(), np.load("z").tolist()) == ([0], [1, 2, 3, 4, 5])
    np.save("a.npy", 4 * x)
    assert main([*run, "clamp", "a.npy", "-alo=5", "-ahi=None", "-o", "y"]) == 0
    assert np.load("y").tolist() == [5, 5, 8, 12, 16, 20]
    assert main([*run, "decay", "a.npy", "-astep=1", "-alr=None", "-o", "y"]) == 1
    assert "'lr' must be float; got 'None'" in capsys.readouterr().err


def test_inspect_tells_of_lists_none_early_gradients_and_tangents(plugin, capsys):
    assert main(["inspect", plugin("real").__file__, "--json"]) == 0
    ops = {op["name"]: op for op in json.loads(capsys.readouterr().out)["ops"]}
    assert (ops["sine"]["tangent"], ops["twice"]["tangent"]) == ("sine_tangent", None)
    assert [ops[name]["inputs"][0]["may_be_empty"] for name in ("total", "split_backward")] == [True, False]
    assert [ops[name]["outputs"][0]["counted"] for name in ("chunk", "products")] == [True, False]
    assert [output["wanted_for"] for output in ops["dot"]["outputs"]] == [[], [], [0], [1]]
    lo, step = ops["clamp"]["attributes"][0], ops["decay"]["attributes"][0]
    assert [(a["optional"], a["required"], a["default"]) for a in (lo, step)] == [
        (True, False, None),
        (False, True, None),
    ]
    assert main(["inspect", plugin("real").__file__]) == 0
    assert "backward: sine_backward; tangent: sine_tangent" in capsys.readouterr().out


def test_options_may_stand_before_the_inputs(bindings):
    assert main(["run", bindings.__file__, "fill", "-a", "n=2", "x.npy", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [5, 5]


def test_run_does_not_write_over_its_plugin(basics):
    shutil.copy(basics.__file__, "b.so")
    run = [sys.executable, "-m", "dlop", "run", "b.so", "square", "x.npy", "-o", "./b.so"]
    assert "-o names the plugin" in subprocess.run(run, capture_output=True, text=True).stderr
    assert Path("b.so").read_bytes() == Path(basics.__file__).read_bytes()


def test_run_with_a_seed(plugin):
    ops = plugin("dropout")
    assert main(["run", ops.__file__, "uniform", "x.npy", "--seed", "3", "-o", "y.npy"]) == 0
    assert np.load("y.npy") == ops.uniform(np.float32(0), key=dlop.random.Key(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent x.npy -o y.npy", "bindings has no op 'absent'; it has copy"),
        ("copy pickle.npy -o y.npy", "cannot read 'pickle.npy'"),
        ("copy short.npy -o y.npy", "cannot read 'short.npy'"),
        ("copy x.npy x.npy -o y.npy", "takes at most 1 inputs; got 2"),
        ("fill x.npy -a n=two -o y.npy", "'n' must be int; got 'two'"),
        ("fill x.npy -a m=2 -o y.npy", "one of its attributes (n); got 'm=2'"),
        ("split x.npy -o y.npy", "gives 2 arrays, but -o names 1 files"),
        ("split x.npy -o y.npy ./y.npy", "names one file twice"),
        ("split x.npy -o y.npy absent/z.npy", "cannot write 'absent/z.npy'"),
    ],
)
def test_a_failed_run_writes_nothing(bindings, capsys, arguments, message):
    np.save("pickle.npy", np.array([None]))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    before = set(Path().iterdir())
    assert main(["run", bindings.__file__, *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == before
