"""`dlop substitute`, and the files that it reads and writes."""

import copy
import re

import numpy as np
import onnx
import pytest
from onnx_substitution import NORM, SWIGLU, assert_same_results, operators, parsed, substituted

import dlop
from dlop._cli import main
from dlop.onnx._substitute.writing import WrittenCall

RANDOM = np.random.default_rng(0)
BLOCK = "h = MatMul(x, m)" + NORM.replace("(x,", "(h,").replace("y =", "u =") + SWIGLU
ROWS = "float[B, S, 256]"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    weights = {
        "m": RANDOM.standard_normal((256, 256), np.float32),
        "w": RANDOM.standard_normal(256, np.float32),
    }
    onnx.save(made := parsed(BLOCK, f"{ROWS} x", f"{ROWS} y", **weights), "model.onnx")
    return made


@pytest.fixture
def command(llm):
    return lambda *more, files=("model.onnx", "fast.onnx"): main(
        ["substitute", *files, "--plugin", llm.__file__, *more]
    )


@pytest.fixture
def failure(command, tmp_path, capsys):
    def run(*arguments, **named):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert command(*arguments, **named) == 1
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return capsys.readouterr().err.partition("dlop: error: ")[2].strip()

    return run


def test_it_shows_progress_reports_and_writes(model, command, llm, capsys):
    assert command() == 0
    out, progress = capsys.readouterr()
    assert re.search(r"rms_norm: 1 site.*\n  y?\S*: Pow ReduceMean Add Sqrt Div Mul, eps=1e-05; error", out)
    assert "rope: no site" in out
    assert float(re.search(r"Largest error of the whole model: (\S+),", out)[1]) < 1e-4
    assert out.endswith("Wrote fast.onnx\n")
    assert "dlop: searching" in progress and "dlop: running the result in ONNX Runtime" in progress
    assert operators(onnx.load("fast.onnx")) == ["MatMul", "rms_norm", "swiglu"]
    assert_same_results(model, onnx.load("fast.onnx"), [llm])


def test_external_weights(model, command, llm, tmp_path):
    external = {
        "save_as_external_data": True,
        "location": "weights",
        "size_threshold": 0,
        "convert_attribute": True,
    }
    onnx.save(copy.deepcopy(model), "model.onnx", **external)
    assert command("--op", "rms_norm") == 0
    with pytest.raises(dlop.ArgumentError, match="is not loaded, so it cannot run; use substitute_file"):
        dlop.onnx.substitute(onnx.load("model.onnx", load_external_data=False), llm)
    (tmp_path / "weights").unlink()
    assert (tmp_path / "fast.onnx").stat().st_size < 4096 < (tmp_path / "fast.onnx.data").stat().st_size
    assert operators(onnx.load("fast.onnx")) == ["MatMul", "rms_norm", "Sigmoid", "Mul", "Mul"]
    assert_same_results(model, onnx.load("fast.onnx"), [llm])


def test_large_weights_in_memory(model, llm):
    result, report = substituted(model, llm.swiglu)
    assert report.counts == {"swiglu": 1}
    assert_same_results(model, result, [llm])


def test_a_model_that_draws_random_numbers_is_verified_and_keeps_drawing(llm):
    onnx.save(parsed("u = RandomNormalLike(x)" + SWIGLU, "float[B, S, 16] x"), "model.onnx")
    report = dlop.onnx.substitute_file("model.onnx", "fast.onnx", llm.swiglu)
    assert "Largest error of the whole model" in str(report)
    nodes = onnx.load("fast.onnx").graph.node
    assert [node.op_type for node in nodes] == ["RandomNormalLike", "swiglu"] and not nodes[0].attribute


def test_a_wrong_result_is_not_written(model, failure, monkeypatch, tmp_path):
    name = WrittenCall.name

    def swapping(self, prefix):
        if prefix != "call":
            for place, value in enumerate(self.node.inputs[::-1]):
                self.node.replace_input_with(place, value)
        name(self, prefix)

    monkeypatch.setattr(WrittenCall, "name", swapping)
    (tmp_path / "fast.onnx").write_text("an earlier result")
    message = failure("--op", "swiglu")
    assert message.startswith(
        "verification failed, so nothing was written: the result differs from the original"
    )


def test_bad_arguments(model, failure):
    assert "it is part of the input model" in failure(files=("model.onnx", "model.onnx"))
    assert "there is no folder" in failure(files=("model.onnx", "absent/fast.onnx"))
    assert "No such file" in failure(files=("absent.onnx", "fast.onnx"))
    assert re.match(
        "--op must name an op of the plugins, which have rms_norm, .*; got 'norm'", failure("--op", "norm")
    )
    assert failure("--size", "T=4") == "the model's inputs have no dynamic size 'T'; they have B, S"


def test_a_damaged_file(model, failure, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString()[:5000])
    assert failure() == "'model.onnx' is not an ONNX model, or is cut short"


def test_a_size_that_cannot_be_guessed(command, failure):
    onnx.save(parsed(NORM, "float[B, D] x", "float[B, D] y", w=np.arange(19, dtype=np.float32)), "model.onnx")
    assert re.match(
        "found no inputs on which the model runs: .* as in --size height=224$", failure(), re.DOTALL
    )
    assert command("--size", "D=19") == 0
    assert operators(onnx.load("fast.onnx")) == ["rms_norm"]


def test_a_plugin_that_the_model_needs(failure, command, plugin):
    def save(domain):
        made = parsed(
            f"u = {domain}.gemm_relu(x, m) {SWIGLU}", "float[B, S, 16] x", m=np.eye(16, dtype=np.float32)
        )
        made.opset_import.add(domain=domain, version=1)
        onnx.save(made, "model.onnx")

    save("unknown")
    assert "(--with Y.so gives it a plugin's ops)" in failure()
    save(plugin("gemm_relu").__name__)
    assert command("--with", plugin("gemm_relu").__file__) == 0
    assert operators(onnx.load("fast.onnx")) == ["gemm_relu", "swiglu"]
