"""Unmodified models of transformers."""

# ruff: noqa: E501 (a table has one case on each line)

import pytest
import torch
from substitution import assert_same, gelu, ran, tiny, tokens
from torch.testing import assert_close

import dlop

full = pytest.mark.full
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
LLAMA = {"rms_norm": 5, "rope": 4, "swiglu": 2, "linear_cross_entropy": 1}


def case(name, counts, kind="AutoModelForCausalLM", marks=full, **settings):
    return pytest.param(name, kind, settings, counts, id=name, marks=marks)


ARCHITECTURES = [
    case("llama", LLAMA, marks=(), **GROUPED),
    case("mistral", LLAMA, **GROUPED),
    case("qwen2", LLAMA, **GROUPED),
    case("qwen3", LLAMA | {"rms_norm": 9}, **GROUPED),
    case("phi3", LLAMA),
    case("olmo2", LLAMA | {"rms_norm": 9}),
    case("gemma", {"rms_norm": 5, "rope": 4, "gelu": 2, "linear_cross_entropy": 1}, **GROUPED),
    # It caps its logits, so the loss is not that of a linear layer.
    case("gemma2", {"rms_norm": 9, "rope": 4, "gelu": 2, "cross_entropy": 1}, **GROUPED),
    case("gpt2", {"layer_norm": 5, "gelu": 2, "linear_cross_entropy": 1}, marks=()),
    case("gpt_neox", {"layer_norm": 5, "rope": 4, "linear_cross_entropy": 1}, rotary_pct=0.5),
    case("bert", {"layer_norm": 6, "linear_cross_entropy": 1}, "AutoModelForMaskedLM"),
    case("vit", {"layer_norm": 5, "linear_cross_entropy": 1}, "AutoModelForImageClassification", image_size=16, patch_size=8, num_labels=99),
    case("t5", {"rms_norm": 12, "linear_cross_entropy": 1}, "AutoModelForSeq2SeqLM", d_ff=48, d_kv=8, num_decoder_layers=2, decoder_start_token_id=0),
]  # fmt: skip


@pytest.fixture(scope="module")
def llm(plugin):
    return plugin("llm")


@pytest.mark.parametrize(("name", "kind", "settings", "counts"), ARCHITECTURES)
def test_an_architecture_trains_as_before(llm, name, kind, settings, counts):
    model = tiny(name, kind, **settings).train()

    def loss(inputs, labels):
        return model(inputs, labels=labels).loss

    def batch(size, length):
        if name == "vit":
            return torch.randn(size, 3, 16, 16), tokens(size)
        return tokens(size, length), tokens(size, length).masked_fill(torch.rand(size, length) < 0.3, -100)

    loss(*batch(3, 7))  # a classifier notes the kind of its labels at first use
    ours = dlop.torch.substitute(loss, [each for each in llm if each.__name__ in LLAMA | counts] + [gelu])
    assert ran(ours, *batch(3, 7))[1] == counts, dlop.torch.report(ours)
    assert dlop.torch.report(ours).counts == counts
    for sizes in (3, 7), (5, 12):
        assert_same(ours, loss, batch(*sizes), list(model.parameters()))


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("place", ["cpu", CUDA])
def test_generate_gives_the_same_tokens(llm, place):
    model = tiny("llama", **GROUPED).to(place).eval()
    ours = dlop.torch.substitute(model, [llm.rms_norm, llm.swiglu, llm.rope])
    settings = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    for size, length in (3, 7), (5, 9):
        prompt = tokens(size, length, device=place)
        prompt[0, :2] = 0
        got, calls = ran(ours.generate, prompt, attention_mask=prompt != 0, **settings)
        wanted = model.generate(prompt, attention_mask=prompt != 0, **settings)
        assert calls == {"rms_norm": 12 * 5, "swiglu": 12 * 2, "rope": 12 * 4}
        assert got.sequences.equal(wanted.sequences)
        assert_close(got.logits, wanted.logits)
    assert dlop.torch.report(ours).counts == {"rms_norm": 5, "swiglu": 2, "rope": 4}


@pytest.mark.parametrize("place", [pytest.param("cpu", marks=full), CUDA])
@pytest.mark.parametrize("precision", ["f32", "autocast", "bf16"])
def test_training_in_each_precision(llm, place, precision):
    model = tiny("llama", **GROUPED).to(place, torch.bfloat16 if precision == "bf16" else torch.float32)
    ours = dlop.torch.substitute(loss := lambda x: model(x, labels=x).loss, llm)
    x = tokens(3, 7, device=place)
    with torch.autocast(place, torch.bfloat16, enabled=precision == "autocast"):
        assert ran(ours, x)[1] == LLAMA, dlop.torch.report(ours)
        assert_same(ours, loss, [x], list(model.parameters()), 2e-5 if precision == "f32" else 5e-2)


@full
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_layers_are_recomputed_with_the_same_dropout(llm, is_reentrant):
    model = tiny("llama", attention_dropout=0.3, use_cache=False, **GROUPED).train()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours, x = dlop.torch.substitute(model, [llm.swiglu]), tokens(3, 7)

    def step(module):
        torch.manual_seed(2)
        model.zero_grad()
        module(x, labels=x).loss.backward()
        return [each.grad for each in model.parameters()]

    got, calls = ran(step, ours)
    assert (calls["swiglu"], calls["swiglu_backward"]) == (4, 2)
    assert_close(got, step(model))


@full
def test_more_layers_take_no_more_trials(llm, monkeypatch):
    from dlop.torch._substitute.running import Runner

    runs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: runs.append(None) or run(*arguments))
    counts = []
    for layers in 2, 6:
        ours = dlop.torch.substitute(tiny("llama", num_hidden_layers=layers), [llm.rms_norm, llm.swiglu])
        ours(tokens(3, 7))
        assert dlop.torch.report(ours).counts == {"rms_norm": 2 * layers + 1, "swiglu": layers}
        counts.append(len(runs))
        runs.clear()
    assert counts[0] == counts[1] > 0
