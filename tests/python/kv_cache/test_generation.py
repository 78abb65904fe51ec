import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from kv_cache.exports import exported, pretend_trained
from kv_cache.oracle import inject

ROOT = Path(__file__).parents[3]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.full)],
)
def test_the_example_generates_what_transformers_does(name):
    text = output_of(sys.executable, ROOT / "examples/kv_cache/generate.py", name)
    assert text.endswith("All 64 greedy tokens equal those from transformers.\n")


@pytest.fixture(scope="module")
def optimum_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    python, uv = folder / "bin/python", (sys.executable, "-m", "uv", "--quiet")
    output_of(*uv, "venv", "--python", sys.executable, folder)
    output_of(*uv, "pip", "install", "--python", python, "--group", f"{ROOT}/pyproject.toml:optimum")
    return python


GENERATE_THROUGH_OPTIMUM = """
import json, sys, torch
from optimum.onnxruntime import ORTModelForCausalLM

ids = torch.tensor(json.loads(sys.argv[1]))
for folder in sys.argv[2:]:
    model = ORTModelForCausalLM.from_pretrained(folder, use_cache=True)
    assert model.can_use_cache
    for beams in (1, 3):
        options = dict(min_new_tokens=12, max_new_tokens=12, do_sample=False, num_beams=beams)
        print(model.generate(ids, attention_mask=(ids != 0).long(), **options).tolist())
"""


@pytest.mark.full
def test_optimum_generates_what_transformers_does(optimum_python, tmp_path):
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    folders, expected = [], []
    for architecture in ("gpt2", "opt", "llama", "mistral", "gpt_neox", "codegen", "bloom"):
        model, folder = pretend_trained(architecture), tmp_path / architecture
        model.config.save_pretrained(folder)
        onnx.save(
            inject(exported(architecture, "tracer", "eager", "f32", "mask+positions")), folder / "model.onnx"
        )
        folders.append(folder)
        for beams in (1, 3):
            options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "num_beams": beams}
            expected.append(model.generate(ids, attention_mask=(ids != 0).long(), **options).tolist())
    text = output_of(optimum_python, "-c", GENERATE_THROUGH_OPTIMUM, json.dumps(ids.tolist()), *folders)
    assert list(map(json.loads, text.splitlines())) == expected
