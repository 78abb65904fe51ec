import copy
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from kv_cache.exports import exported
from kv_cache.graphs import with_example_ops
from kv_cache.handwritten import handwritten
from kv_cache.oracle import inject, largest_error
from kv_cache.quantizers import quantized

from dlop._cli import main
from dlop.onnx import KeyValueCacheInjector
from dlop.onnx._kv_cache.rewriting.rows import Rows

LLAMA = ("llama", "tracer", "sdpa", "f32", "mask+positions")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(model, path="model.onnx", location=None):
    onnx.save(copy.deepcopy(model), path, save_as_external_data=bool(location), location=location)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def failure(tmp_path, capsys):
    def run(*arguments):
        before = contents(tmp_path)
        assert main(["kv-cache", *arguments]) == 1
        assert contents(tmp_path) == before
        return capsys.readouterr().err.partition("dlop: error: ")[2]

    return run


def test_it_verifies_and_reports(tmp_path, capsys):
    save(exported(*LLAMA))
    before = contents(tmp_path)
    assert main(["kv-cache", "model.onnx", "cached.onnx"]) == 0
    out, progress = capsys.readouterr()
    assert "Found 4 matches" in out
    assert float(re.search(r"Largest error: (\S+),", out)[1]) < 1e-4
    assert re.findall(r"verifying \d/4: (.*)", progress) == [
        "prefill",
        "single steps",
        "chunks",
        "left padding",
    ]
    assert onnx.load("cached.onnx") == inject(exported(*LLAMA))
    (tmp_path / "cached.onnx").unlink()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "make",
    [
        handwritten,
        lambda: handwritten(keep=lambda x: x[:, -1]),
        lambda: exported("gpt_neox", "tracer", "eager", "f16", "mask+positions"),
        lambda: exported("mistral", "dynamo", "operator", "f32", "mask"),
        lambda: quantized(exported(*LLAMA), "QDQ"),
    ],
    ids=["short context", "last logits", "f16", "operator", "static"],
)
def test_it_verifies_other_kinds_of_model(make, capsys):
    save(make())
    assert main(["kv-cache", "model.onnx", "cached.onnx"]) == 0
    assert "Largest error" in capsys.readouterr().out


def test_external_weights_follow_the_result_to_another_folder(tmp_path):
    source, target = tmp_path / "mon modèle", tmp_path / "à part"
    source.mkdir(), target.mkdir()
    save(exported(*LLAMA), source / "model.onnx", "weights.bin")
    for _ in range(2):
        assert main(["kv-cache", str(source / "model.onnx"), str(target / "cached 1.onnx")]) == 0
    shutil.rmtree(source)
    assert sorted(path.name for path in target.iterdir()) == ["cached 1.onnx", "cached 1.onnx.data"]
    onnx.checker.check_model(target / "cached 1.onnx")
    assert largest_error(exported(*LLAMA), target / "cached 1.onnx") < 1e-5


@pytest.mark.parametrize("case", [LLAMA, ("opt", "dynamo", "sdpa", "f32", "ids")], ids="-".join)
def test_sizes_and_attributes_stored_as_external_data(case, tmp_path, capsys):
    (tmp_path / "é").mkdir()
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(copy.deepcopy(exported(*case)), "é/model.onnx", **options)
    assert main(["kv-cache", "é/model.onnx", "cached.onnx"]) == 0
    assert "Largest error" in capsys.readouterr().out
    shutil.rmtree("é")
    assert largest_error(exported(*case), "cached.onnx") < 1e-5


def test_a_wrong_result_is_caught_and_an_older_output_kept(tmp_path, failure, monkeypatch):
    def first_rows(self, value, span, depth=0):
        return self._build.slice(value, span.axis, self._build.constant([0]), self._build.new)

    monkeypatch.setattr(Rows, "of", first_rows)
    save(handwritten(), location="weights")
    (tmp_path / "cached.onnx").write_text("older")
    assert re.match(
        "the cached model differs from the original by .*; nothing was written",
        failure("model.onnx", "cached.onnx"),
    )


def test_plugin_ops_are_verified_with_their_libraries(plugin, basics, failure, capsys):
    save(with_example_ops(handwritten()))
    gemm_relu = plugin("gemm_relu")
    first, second = (["--with", str(library.__file__)] for library in (basics, gemm_relu))
    message = failure("model.onnx", "cached.onnx", *first)
    assert "--with Y.so" in message and "--no-verify" in message and "gemm_relu" in message
    assert "absent.so" in failure("model.onnx", "cached.onnx", "--with", "absent.so")

    assert main(["kv-cache", *first, "model.onnx", *second, "cached.onnx"]) == 0
    assert float(re.search(r"Largest error: (\S+),", capsys.readouterr().out)[1]) < 1e-4
    assert {node.domain for node in onnx.load("cached.onnx").graph.node} == {"", "basics", "gemm_relu"}
    assert largest_error(handwritten(), "cached.onnx", plugins=[basics, gemm_relu]) < 1e-5

    assert main(["kv-cache", "model.onnx", "unverified.onnx", "--no-verify"]) == 0
    assert onnx.load("unverified.onnx") == onnx.load("cached.onnx")


def test_a_refusal(failure):
    save(exported("bert"))
    assert "like an encoder: node" in failure("model.onnx", "cached.onnx")


def test_the_input_is_never_overwritten(tmp_path, failure):
    save(handwritten(), location="cached.onnx.data")
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    for output in ("model.onnx", "./link.onnx", "cached.onnx", "cached.onnx.data"):
        assert "it is part of the input model" in failure("model.onnx", output)


def test_bad_paths(failure):
    sys.stderr.reconfigure(errors="backslashreplace")  # As it is outside pytest.
    save(handwritten())
    assert "No such file or directory: 'absent.onnx'" in failure("absent.onnx", "cached.onnx")
    assert "Is a directory" in failure(".", "cached.onnx")
    assert "there is no folder 'absent'" in failure("model.onnx", "absent/cached.onnx")
    assert "it is not a regular file" in failure("model.onnx", ".")
    latin = os.fsdecode(b"caf\xe9.onnx")
    assert "only paths in UTF-8" in failure("model.onnx", latin)
    shutil.copy("model.onnx", latin)
    assert "only paths in UTF-8" in failure(latin, "cached.onnx")


def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, failure):
    save(exported("bert"))
    (tmp_path / "cached.onnx").symlink_to("absent/cached.onnx")
    assert failure("model.onnx", "cached.onnx") == "cannot write 'cached.onnx': No such file or directory\n"


def test_an_output_that_is_a_link(tmp_path, failure):
    save(handwritten())
    save(handwritten(), "split.onnx", "weights")
    (tmp_path / "link.onnx").symlink_to("cached.onnx")
    assert "it is a link" in failure("split.onnx", "link.onnx")
    assert main(["kv-cache", "model.onnx", "link.onnx"]) == 0
    assert onnx.load("cached.onnx") == inject(handwritten())


def test_bad_files(tmp_path, failure):
    save(handwritten(), location="weights")
    whole = (tmp_path / "model.onnx").read_bytes()
    for content in (b"version https://git-lfs.example/spec/v1\n", whole[: len(whole) // 2]):
        (tmp_path / "bad.onnx").write_bytes(content)
        assert failure("bad.onnx", "cached.onnx") == "'bad.onnx' is not an ONNX model, or is cut short\n"
    (tmp_path / "bad.onnx").write_bytes(b"")
    assert "the model is empty" in failure("bad.onnx", "cached.onnx")

    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[:-8])
    assert re.match(
        "cannot read .*, a weight of 'model.onnx', from '.*weights'", failure("model.onnx", "cached.onnx")
    )
    (tmp_path / "weights").write_bytes(b"")
    assert re.search(
        r"cut short: it must have at least \d+ bytes; got 0$", failure("model.onnx", "cached.onnx")
    )
    (tmp_path / "weights").unlink()
    assert re.match(
        "cannot read .*, a weight of 'model.onnx', from '.*weights'", failure("model.onnx", "cached.onnx")
    )


@pytest.mark.full
def test_weights_past_2_gib(tmp_path):
    model = copy.deepcopy(handwritten())
    rows = 2**30 // (32 * 4) + 1000
    tables = [each for each in model.graph.initializer if each.name in ("tokens.weight", "positions.weight")]
    for table in tables:
        table.raw_data = np.resize(onnx.numpy_helper.to_array(table), (rows, 32)).tobytes()
        table.dims[0] = rows

    cached = KeyValueCacheInjector().apply(model)
    kept = {each.name: each for each in cached.graph.initializer}
    assert all(kept[table.name].raw_data == table.raw_data for table in tables)
    del cached, kept

    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    onnx.save(model, "in/model.onnx", save_as_external_data=True)
    assert main(["kv-cache", "in/model.onnx", "out/cached.onnx"]) == 0
    shutil.rmtree("in")
    assert (tmp_path / "out/cached.onnx.data").stat().st_size > 2**31
    onnx.checker.check_model("out/cached.onnx")
    assert largest_error(handwritten(), "out/cached.onnx") < 1e-5
    shutil.rmtree("out")


def test_it_says_how_to_get_a_missing_onnx_runtime():
    script = (
        "import sys; sys.modules['onnxruntime'] = None; from dlop._cli import main; exit(main(sys.argv[1:]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "kv-cache", "a", "b"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (
        1,
        "dlop: error: dlop.onnx needs 'onnxruntime': pip install onnxruntime, or one of its other builds "
        "such as onnxruntime-gpu\n",
    )
