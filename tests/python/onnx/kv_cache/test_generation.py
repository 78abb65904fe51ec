import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from kv_cache.exports import exported, pretend_trained
from kv_cache.oracle import empty_cache, feed, inject, session, step, uncached_logits
from kv_cache.quantizers import quantized
from kv_cache.speech import SENTENCES, WHISPER, spoken_features

from dlop._cli import main

ROOT = Path(__file__).parents[4]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.full)],
)
def test_the_example_generates_what_transformers_does(name):
    text = output_of(sys.executable, ROOT / "examples/kv_cache/generate.py", name)
    assert text.endswith("All 64 greedy tokens equal those from transformers.\n")


def test_t5_small_translates_as_in_transformers():
    text = output_of(sys.executable, ROOT / "examples/kv_cache/translate.py")
    assert text.startswith("Der Garten ist klein")
    assert text.endswith(" greedy tokens equal those from transformers.\n")


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.mark.full
def test_whisper_tiny_transcribes_as_in_transformers():
    example = runpy.run_path(f"{ROOT}/examples/kv_cache/translate.py")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER, language="en", task="transcribe")
    runner = session(inject(example["export"](model)))
    for sentence, features in zip(SENTENCES, spoken_features()[:, None], strict=True):
        encoded = model.get_encoder()(features).last_hidden_state.numpy(force=True)
        tokens = example["decode"](runner, encoded, tokenizer.prefix_tokens, tokenizer.eos_token_id)
        expected = model.generate(features, language="en", task="transcribe")[0]
        transcript = tokenizer.decode(tokens, skip_special_tokens=True)
        assert transcript == tokenizer.decode(expected, skip_special_tokens=True)
        assert words(transcript) == words(sentence)


@pytest.mark.full
def test_dynamically_quantised_distilgpt2_is_no_further_from_the_float_model(tmp_path):
    name, path = "distilbert/distilgpt2", tmp_path / "model.onnx"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    runpy.run_path(f"{ROOT}/examples/kv_cache/generate.py")["export"](model, path)
    onnx.save(quantized(onnx.load(path), "dynamic", operators=None), path)
    assert main(["kv-cache", str(path), str(tmp_path / "cached.onnx")]) == 0

    ids = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(" ".join(SENTENCES * 2))])
    plain, runner = session(path), session(tmp_path / "cached.onnx")
    cache, rows = empty_cache(runner, 1), []
    for end in range(1, ids.shape[1] + 1):
        seen, mask = ids[:, :end], np.ones_like(ids[:, :end])
        logits, cache = step(runner, feed(runner, seen, mask, end - 1), cache)
        rows.append((uncached_logits(plain, seen, mask)[0, -1], logits[0, -1]))
    expected = model(torch.tensor(ids)).logits[0].double().log_softmax(-1).detach()
    got = torch.tensor(np.array(rows)).transpose(0, 1).log_softmax(-1)
    uncached, cached = (expected.exp() * (expected - got)).sum(-1).mean(-1)
    assert 0 < cached <= uncached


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


DECODE_THROUGH_OPTIMUM = """
import json, sys, torch
import optimum.onnxruntime

kind, folder, options = sys.argv[1:]
inputs = torch.load(f"{folder}/inputs.pt")
for binding in (False, True):
    model = getattr(optimum.onnxruntime, kind).from_pretrained(folder, use_io_binding=binding)
    assert model.decoder.can_use_cache and model.decoder_with_past is None
    for beams in (1, 3):
        print(model.generate(**inputs, **json.loads(options), num_beams=beams).tolist())
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kind", "task"),
    [
        ("google-t5/t5-small", "ModelForSeq2SeqLM", "text2text-generation"),
        (WHISPER, "ModelForSpeechSeq2Seq", "automatic-speech-recognition"),
    ],
)
def test_optimum_decodes_what_transformers_does(name, kind, task, optimum_python, tmp_path):
    output_of(optimum_python, "-m", "optimum.exporters.onnx", "--model", name, "--task", task, tmp_path)
    assert main(["kv-cache", *(str(tmp_path / f"decoder_model{end}.onnx") for end in ("", "_merged"))]) == 0

    tokenizer, options = transformers.AutoTokenizer.from_pretrained(name), {"max_new_tokens": 60}
    if name == WHISPER:
        inputs = {"input_features": spoken_features()}
        options |= {"language": "en", "task": "transcribe"}
    else:
        texts = [f"translate English to French: {sentence}" for sentence in SENTENCES]
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    torch.save(inputs, tmp_path / "inputs.pt")
    model = getattr(transformers, f"Auto{kind}").from_pretrained(name)
    expected = [model.generate(**inputs, **options, num_beams=beams).tolist() for beams in (1, 3)]
    text = output_of(
        optimum_python, "-c", DECODE_THROUGH_OPTIMUM, f"ORT{kind}", tmp_path, json.dumps(options)
    )
    got, expected = (
        [tokenizer.batch_decode(tokens, skip_special_tokens=True) for tokens in runs]
        for runs in (map(json.loads, text.splitlines()), expected * 2)
    )
    assert got == expected
