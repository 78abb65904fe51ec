"""What a new user does who has only the wheel and the manual."""

import json
import os
import shutil
from pathlib import Path

import manual
import pytest
from installs import outside
from installs.outside import run
from installs.venvs import DEVELOPMENT_PACKAGES, Venv
from toolchain import ROOT

pytestmark = pytest.mark.full

TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))


@pytest.fixture(scope="module")
def user(wheels, tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("newcomer"))
    venv.install_dlop(wheels)
    # It lends the frameworks, which are large to download.
    (venv.packages / "frameworks.pth").write_text(f"{DEVELOPMENT_PACKAGES}\n")
    assert venv.run("python", "-c", "import dlop; print(dlop.__path__[0])") == f"{venv.dlop}\n"
    return venv


@pytest.fixture(scope="module")
def project(user):
    """A new project, with an RMSNorm in place of the template's op."""
    project = user.folder / "rms-norm"
    user.run("dlop", "new", project)
    shutil.copy(user.dlop / "examples/rms_norm/rms_norm.cpp", project / "src")
    user.run("pip", "install", project)
    return project


def test_the_op_is_built_checked_and_timed(user, project):
    plugin = project / "rms_norm.so"
    user.run("dlop", "build", project / "src", "-o", plugin)
    assert "rms_norm: 2 ops, 0 findings" in user.run("dlop", "check", plugin)
    (timing,) = json.loads(user.run("dlop", "bench", plugin, "rms_norm", "--call", "x: [64, 8]", "--json"))
    assert timing["bytes"] == 4 * (2 * 64 * 8 + 8 + 64) and timing["seconds"] > 0


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_it_trains_as_the_frameworks_own_norm_does(user, project, framework):
    losses = json.loads(user.run("python", Path(outside.__file__).with_name(f"train_in_{framework}.py")))
    expected = losses.pop("reference")
    assert losses and expected[-1] < expected[0] / 2
    for way, curve in losses.items():
        assert curve == pytest.approx(expected, rel=1e-3), way


def test_a_missing_openmp_is_named(user, project, tmp_path):
    shutil.copytree(user.dlop, tmp_path / "dlop", copy_function=os.link)
    module = tmp_path / "dlop/lib/dlop/openmp.so"
    patched = module.read_bytes().replace(b"libgomp.so.1", b"libgone.so.1")
    module.unlink()
    module.write_bytes(patched)
    script = "import numpy as np, rms_norm; x = np.ones((999, 999), 'f'); rms_norm.lib.rms_norm(x, x[0])"
    with pytest.raises(AssertionError, match=r"dlop\.Error: rms_norm: libgone\.so\.1: cannot open"):
        run(user.bin / "python", "-c", script, cwd=tmp_path)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_each_tutorial_needs_no_checkout(user, page, tmp_path):
    activated = {"PATH": f"{user.bin}{os.pathsep}{outside.PATH}"}
    (copy_examples,) = manual.blocks_of(ROOT / "docs/index.md")
    run("bash", "-ec", copy_examples.text, cwd=tmp_path, **activated)
    run(user.bin / "python", manual.__file__, page, cwd=tmp_path, **activated)
