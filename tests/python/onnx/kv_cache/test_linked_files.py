"""The command reads a model's external data exactly where ONNX Runtime does."""

import copy
import os
import shutil
from pathlib import Path

import onnx
import pytest
from kv_cache.handwritten import handwritten
from kv_cache.oracle import largest_error, session

from dlop._cli import main

MODEL, DATA = Path("snapshot/model.onnx"), Path("snapshot/weights")


@pytest.fixture(autouse=True)
def in_new_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("snapshot", "blobs/deeper", "blobs2", "out"):
        Path(folder).mkdir(parents=True)


def save(location="weights", **options):
    model = copy.deepcopy(handwritten())
    onnx.save(model, MODEL, save_as_external_data=True, location="weights", **options)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    MODEL.write_bytes(model.SerializeToString())


def move_and_link(path, target):
    path.rename(target)
    path.symlink_to(f"../{target}")


def assert_injected():
    assert main(["kv-cache", str(MODEL), "out/cached.onnx"]) == 0
    for folder in ("snapshot", "blobs", "blobs2"):
        shutil.rmtree(folder)
    assert largest_error(handwritten(), "out/cached.onnx") < 1e-5


def assert_refused(cause, capsys):
    assert main(["kv-cache", str(MODEL), "out/cached.onnx", "--no-verify"]) == 1
    message = capsys.readouterr().err
    assert "a weight of 'snapshot/model.onnx'" in message and cause in message
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize(
    ("model", "data", "location", "is_allowed"),
    [
        ("blobs/a", "blobs/b", "weights", True),
        ("blobs/a", "blobs/deeper/b", "weights", True),
        ("blobs/a", None, "weights", True),
        ("blobs/a", "blobs/b", "../blobs/b", True),
        (None, "snapshot/b", "weights", True),
        (None, None, "../snapshot/weights", True),
        ("blobs/a", "blobs2/b", "weights", False),
        ("blobs/deeper/a", "blobs/b", "weights", False),
        (None, "blobs/b", "weights", False),
        (None, "blobs/b", "../blobs/b", False),
    ],
)
def test_symbolic_links(model, data, location, is_allowed, capsys):
    save(location)
    for path, target in ((MODEL, model), (DATA, data)):
        if target:
            move_and_link(path, target)
    if is_allowed:
        session(MODEL)
        assert_injected()
    else:
        with pytest.raises(Exception, match="escapes model directory"):
            session(MODEL)
        assert_refused("it must lie under '", capsys)


def test_linked_files_that_hold_the_sizes_too():
    save(size_threshold=0, convert_attribute=True)
    move_and_link(MODEL, "blobs/a")
    move_and_link(DATA, "blobs/b")
    assert_injected()


def test_a_hard_link():
    save()
    os.link(DATA, "blobs/b")
    session(MODEL)
    assert_injected()


def test_an_absolute_location(capsys):
    save(str(DATA.absolute()))
    with pytest.raises(Exception, match="Absolute path not allowed"):
        session(MODEL)
    assert_refused("the location must be relative to the model", capsys)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(os.mkfifo, "not a regular file"), (lambda path: path.symlink_to(path.name), "weights")],
)
def test_data_that_is_no_file(make, cause, capsys):
    save()
    DATA.unlink()
    make(DATA)
    assert_refused(cause, capsys)


def test_the_target_of_a_link_is_never_overwritten(capsys):
    save()
    move_and_link(MODEL, "blobs/a")
    move_and_link(DATA, "blobs/b.data")
    assert main(["kv-cache", str(MODEL), "blobs/b"]) == 1
    assert "it is part of the input model" in capsys.readouterr().err
