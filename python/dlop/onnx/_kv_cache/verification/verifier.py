"""Judges a cached model by its original."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlop._core.errors import Error
from dlop.library import Library
from dlop.onnx._files.storage import ModelFile
from dlop.onnx._kv_cache.injector import Injection
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.verification.dequantize import dequantized
from dlop.onnx._kv_cache.verification.scenarios import Scenario, plan
from dlop.onnx._sessions import Session, tolerance

_LONGEST_RUN = 24
_STANDARD_ERRORS = 3


class _Pair(NamedTuple):
    original: Session
    cached: Session


class _Outcome(NamedTuple):
    scenario: str
    error: float
    largest_output: float
    is_acceptable: bool


def verify(
    injection: Injection,
    original: ModelFile,
    cached: Path,
    plugins: Sequence[Library],
    say: Callable[[str], None],
) -> list[str]:
    """Returns the findings, or raises an `Error`. `say` is told of the progress."""

    def load(form: str, first: Path | bytes, second: Path | bytes) -> _Pair:
        say(f"loading both {form}models in ONNX Runtime")
        is_quantized = injection.is_static or injection.is_dynamic
        return _Pair(
            Session(f"the {form}original model", first, plugins, is_quantized),
            Session(f"the {form}cached model", second, plugins, is_quantized),
        )

    # A dynamic scale covers all the tokens of a call, so only without those scales can the two be equal.
    if injection.is_dynamic:
        pair = load("dequantised ", dequantized(original.path), dequantized(cached))
    else:
        pair = load("", original.original, cached)
    scenarios = plan(injection, _longest_run(injection, pair))
    outcomes = []
    for number, scenario in enumerate(scenarios, 1):
        say(f"verifying {number}/{len(scenarios)}: {scenario.name}")
        outcomes.append(_compare(scenario, pair, tolerance(injection.is_static, injection.is_half)))
    worst = max(outcomes, key=lambda outcome: (not outcome.is_acceptable, outcome.error))
    finding = f"{worst.error:.3g}, in {worst.scenario}, on outputs of up to {worst.largest_output:.3g}"
    finding += ", with both dequantised" * injection.is_dynamic
    if not worst.is_acceptable:
        raise Error(f"the cached model differs from the original by {finding}; nothing was written")
    findings = [f"Largest error: {finding}"]
    if injection.is_dynamic:
        exact = pair.original
        del pair
        findings.append(_compare_noise(scenarios, exact, load("", original.original, cached)))
    return findings


def _longest_run(injection: Injection, pair: _Pair) -> int:
    probe = Scenario("the longest run", [1, _LONGEST_RUN - 1], injection)
    try:
        list(zip(probe.uncached(pair.original), probe.cached(pair.cached), strict=True))
    except Error:
        return max(LENGTHS)  # The model's context may be that short, or it may rescale that early.
    return _LONGEST_RUN


def _compare(scenario: Scenario, pair: _Pair, limit: float) -> _Outcome:
    error = largest = 0.0
    for expected, got in zip(scenario.uncached(pair.original), scenario.cached(pair.cached), strict=True):
        known = np.isfinite(expected)
        with np.errstate(invalid="ignore"):
            error = max(error, np.nan_to_num(np.abs(got - expected)[known], nan=np.inf).max(initial=0))
        largest = max(largest, np.abs(expected[known]).max(initial=0))
    if not largest:
        raise Error(f"cannot verify {scenario.name}: the original model yields only NaN, infinity or 0")
    return _Outcome(scenario.name, error, largest, error < limit * largest)


def _compare_noise(scenarios: list[Scenario], exact: Session, pair: _Pair) -> str:
    """The cached model must be no further from the dequantised one than the original is, but for chance."""
    distances = []
    for scenario in scenarios:
        runs = scenario.uncached(exact), scenario.uncached(pair.original), scenario.cached(pair.cached)
        for expected, *others in zip(*runs, strict=True):
            with np.errstate(invalid="ignore"):
                squares = np.where(np.isfinite(expected), np.square(np.array(others) - expected), 0)
            distances.append(np.sqrt(squares.reshape(2, len(expected), -1).mean(2)))
    original, cached = np.hstack(distances)
    excess = cached - original
    finding = f"{cached.mean():.3g} with the cache, and {original.mean():.3g} without"
    if not excess.mean() <= _STANDARD_ERRORS * excess.std() / np.sqrt(excess.size):
        raise Error(
            f"the cache takes the model further from its dequantised form: a token's error is {finding}; "
            "nothing was written. Inject the cache before quantising"
        )
    return f"Error from quantising, for a token: {finding}"
