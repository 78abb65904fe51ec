"""An injected KV cache, beside the uncached graph and an export with its own cache; and injection's cost."""

import copy
import gc
import subprocess
import sys
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from harness import ROOT, best_times, duration, report

import dlop.onnx

FOLDER = ROOT / "build" / "bench" / "kv_cache"
OPT_LAYERS = 24
# For each encoder-decoder model: its name, Optimum's task for it, and the encoder's length.
TRANSLATORS = {
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past", 64),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past", 1500),
}


def export(model: object, path: Path, cached: bool = False, **options: object) -> None:
    import torch
    import transformers

    config = model.config
    layers = range(config.num_hidden_layers * cached)
    parts = [f"{layer}.{part}" for layer in layers for part in ("key", "value")]

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> list[torch.Tensor]:
            cache = transformers.DynamicCache(config=config) if cached else None
            for layer in layers:
                # Assigned, because update() would copy the whole cache once more in the graph.
                entry = cache.layers[layer]
                entry.keys, entry.values, entry.is_initialized = *past[2 * layer : 2 * layer + 2], True
            logits = self.model(ids, attention_mask=mask, past_key_values=cache, use_cache=cached).logits
            return [logits, *(t for n in layers for t in (cache.layers[n].keys, cache.layers[n].values))]

    heads = config.num_attention_heads
    past = [torch.zeros(2, heads, 3, config.hidden_size // heads) for _ in parts]
    inputs = {"input_ids": {1: "new"}, "attention_mask": {1: "total" if cached else "new"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "new"}} | {f"present.{part}": {2: "total"} for part in parts}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            (torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5 + 3 * cached, dtype=torch.int64), *past),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} | axes for name, axes in (inputs | outputs).items()},
            dynamo=False,
            **options,
        )


def deepened(model: onnx.ModelProto, layers: int) -> onnx.ModelProto:
    """A model of two layers with its second repeated, each copy naming its own absent weights."""
    graph = model.graph
    places = [place for place, node in enumerate(graph.node) if "/layers.1/" in node.name]
    before, layer, after = (
        graph.node[: places[0]],
        graph.node[places[0] : places[-1] + 1],
        graph.node[places[-1] + 1 :],
    )
    entry = [node for node in before if "/layers.0/" in node.name][-1].output[0]
    last = layer[-1].output[0]
    read = {name for node in layer for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in read]
    own = {name for node in layer for name in node.output} | {tensor.name for tensor in weights}

    result = copy.deepcopy(model)
    del result.graph.node[places[-1] + 1 :]
    names = {last: last}
    for number in range(2, layers):
        names = {name: f"{name}@{number}" for name in own} | {entry: names[last]}
        for tensor in weights:
            result.graph.initializer.append(tensor)
            result.graph.initializer[-1].name = names[tensor.name]
        add_renamed(result, layer, names, f"@{number}")
    add_renamed(result, after, {last: names[last]}, "")
    return result


def add_renamed(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], names: dict[str, str], suffix: str
) -> None:
    for node in nodes:
        model.graph.node.append(node)
        added = model.graph.node[-1]
        added.name += suffix
        added.input[:] = [names.get(name, name) for name in node.input]
        added.output[:] = [names.get(name, name) for name in node.output]


def prepare() -> None:
    """Exports the models, on the first run only."""
    if (FOLDER / "opt.onnx").exists():
        return
    import transformers

    FOLDER.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    export(model, FOLDER / "uncached.onnx")
    export(model, FOLDER / "exported.onnx", cached=True)

    sizes = {"hidden_size": 2048, "word_embed_proj_dim": 2048, "ffn_dim": 8192, "num_attention_heads": 32}
    config = transformers.OPTConfig(num_hidden_layers=2, **sizes)
    export(transformers.OPTForCausalLM(config), FOLDER / "opt2.onnx")
    onnx.save(
        onnx.load(FOLDER / "opt2.onnx"), FOLDER / "opt2.onnx", save_as_external_data=True, location="weights"
    )
    (FOLDER / "weights").unlink()
    (FOLDER / "opt2.onnx").rename(FOLDER / "opt.onnx")


def prepare_translators() -> None:
    """Has Optimum export them, from an environment of its own, on the first run only."""
    python, uv = FOLDER / "optimum/bin/python", (sys.executable, "-m", "uv", "--quiet")
    for label, (name, task, _) in TRANSLATORS.items():
        folder = FOLDER / label
        if (folder / "decoder_model_merged.onnx").exists():
            continue
        for command in (
            (*uv, "venv", "--allow-existing", "--python", sys.executable, FOLDER / "optimum"),
            (*uv, "pip", "install", "--python", python, "--group", f"{ROOT}/pyproject.toml:optimum"),
            (python, "-m", "optimum.exporters.onnx", "--model", name, "--task", task, folder),
        ):
            subprocess.run(command, check=True)


def one_token(session: onnxruntime.InferenceSession, context: int) -> Callable[[], list[np.ndarray]]:
    random = np.random.default_rng(0)
    feeds = {
        past.name: random.standard_normal((1, 12, context - 1, 64), np.float32)
        for past in session.get_inputs()
        if past.name.startswith("past")
    }
    feeds["input_ids"] = random.integers(50257, size=(1, 1 if feeds else context))
    feeds["attention_mask"] = np.ones((1, context), np.int64)
    return lambda: session.run(None, feeds)


def load(source: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Otherwise each session's idle threads spin on the cores that the next one is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def generation() -> None:
    cached = dlop.onnx.KeyValueCacheInjector().apply(onnx.load(FOLDER / "uncached.onnx"))
    sources = (cached.SerializeToString(), FOLDER / "uncached.onnx", FOLDER / "exported.onnx")
    ours, uncached, exported = map(load, sources)
    np.testing.assert_allclose(one_token(ours, 512)()[0], one_token(exported, 512)()[0], atol=1e-2)

    work = "distilgpt2, one token at context 512"
    slow, fast = best_times(one_token(uncached, 512), one_token(ours, 512), rounds=5)
    report(work, fast, "uncached graph", slow, at_most=0.1)
    fast, peer = best_times(one_token(ours, 512), one_token(exported, 512), rounds=100)
    report(work, fast, "exported with its cache", peer, at_most=1.05)

    contexts = (64, 256, 512, 768, 1024)
    times = best_times(*(one_token(ours, context) for context in contexts), rounds=40)
    print(
        "one token at context", ", ".join(f"{c}: {duration(t)}" for c, t in zip(contexts, times, strict=True))
    )
    # A ratio of 1 is linear; a quadratic cost would make it 2.7.
    early, late = (times[2] - times[0]) / (512 - 64), (times[4] - times[2]) / 512
    report("cost of each cached token, contexts 512 to 1024", late, "contexts 64 to 512", early)


def one_decoded_token(
    source: bytes | Path, encoder_length: int, context: int = 32
) -> Callable[[], list[np.ndarray]]:
    session = load(source)
    _, heads, _, size = next(each.shape for each in session.get_inputs() if each.name.startswith("past"))
    known = {
        "input_ids": np.array([[5]]),
        "encoder_hidden_states": np.ones((1, encoder_length, heads * size), np.float32),
        "encoder_attention_mask": np.ones((1, encoder_length), np.int64),
        "use_cache_branch": np.array([True]),
        "cache_position": np.array([context - 1]),
    }
    random, feeds = np.random.default_rng(0), {}
    for name in (each.name for each in session.get_inputs()):
        shape = (1, heads, encoder_length if "encoder" in name else context - 1, size)
        feeds[name] = known[name] if name in known else random.standard_normal(shape, np.float32)
    return lambda: session.run(None, feeds)


def translation() -> None:
    peers = {
        "decoder_model_merged": "Optimum's merged decoder",
        "decoder_with_past_model": "Optimum's decoder with past",
    }
    for label, (_, _, encoder_length) in TRANSLATORS.items():
        cached = dlop.onnx.KeyValueCacheInjector().apply(onnx.load(FOLDER / label / "decoder_model.onnx"))
        sources = [cached.SerializeToString(), *(FOLDER / label / f"{name}.onnx" for name in peers)]
        # Two sessions of one file differ by up to 5%, so each side gets the best of three.
        sides = [one_decoded_token(source, encoder_length) for source in sources * 3]
        for side in sides[1:3]:
            np.testing.assert_allclose(sides[0]()[0], side()[0], atol=1e-2)
        ours, *others = np.reshape(best_times(*sides, rounds=40), (3, -1)).min(axis=0)
        for name, peer in zip(peers.values(), others, strict=True):
            report(f"{label}, one token at context 32", ours, name, peer, at_most=1.05)


def inject_opt(layers: int) -> Callable[[], onnx.ModelProto]:
    model = deepened(onnx.load(FOLDER / "opt.onnx", load_external_data=False), layers)
    warnings.filterwarnings("ignore", ".*could not be validated")
    return lambda: dlop.onnx.KeyValueCacheInjector("opt").apply(model)


def peak_memory() -> None:
    matches = len(inject_opt(OPT_LAYERS)().graph.output) - 1
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    megabytes = int(status["VmHWM"].split()[0]) * 1024 / 1e6
    verdict = "met" if matches == 48 and megabytes < 1000 else "MISSED"
    print(
        f"OPT-1.3b without weights: {matches} matches in {megabytes:.0f} MB  target 48, under 1 GB  {verdict}"
    )


def injection() -> None:
    subprocess.run([sys.executable, __file__, "peak_memory"], check=True)
    # One run of each, after a warm-up: they take seconds.
    inject_opt(2)()
    shallow, deep = (
        timeit.timeit(inject_opt(layers), setup=gc.enable, number=1)
        for layers in (OPT_LAYERS, 10 * OPT_LAYERS)
    )
    report("injection into 240 layers of OPT-1.3b", deep, "its 24 layers", shallow, at_most=15)


if __name__ == "__main__":
    prepare()
    prepare_translators()
    parts = {part.__name__: part for part in (prepare, generation, translation, injection, peak_memory)}
    for name in sys.argv[1:] or ("generation", "translation", "injection"):
        parts[name]()
