"""Judges a cached model by its original."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlop._errors import Error
from dlop.library import Library
from dlop.onnx._kv_cache.files.storage import ModelFile
from dlop.onnx._kv_cache.injector import Injection
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.verification.scenarios import Scenario, plan
from dlop.onnx._kv_cache.verification.sessions import Session

_LONGEST_RUN = 24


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
    say("loading both models in ONNX Runtime")
    pair = _Pair(
        Session("the original model", original.original, plugins, injection.is_quantized),
        Session("the cached model", cached, plugins, injection.is_quantized),
    )
    scenarios = plan(injection, _longest_run(injection, pair))
    outcomes = []
    for number, scenario in enumerate(scenarios, 1):
        say(f"verifying {number}/{len(scenarios)}: {scenario.name}")
        outcomes.append(_compare(scenario, pair, _tolerance(injection, scenario)))
    worst = max(outcomes, key=lambda outcome: (not outcome.is_acceptable, outcome.error))
    finding = f"{worst.error:.3g}, in {worst.scenario}, on outputs of up to {worst.largest_output:.3g}"
    if not worst.is_acceptable:
        raise Error(f"the cached model differs from the original by {finding}; nothing was written")
    return [f"Largest error: {finding}"]


def _longest_run(injection: Injection, pair: _Pair) -> int:
    probe = Scenario("the longest run", [1, _LONGEST_RUN - 1], injection)
    try:
        list(zip(probe.uncached(pair.original), probe.cached(pair.cached), strict=True))
    except Error:
        return max(LENGTHS)  # The model's context may be that short, or it may rescale that early.
    return _LONGEST_RUN


def _tolerance(injection: Injection, scenario: Scenario) -> float:
    """Over the largest output. In a quantised model, one rounding may fall the other way."""
    if injection.is_dynamic and len(scenario.steps) > 1:
        return np.inf
    return 0.1 if injection.is_quantized else 0.03 if injection.is_half else 1e-3


def _compare(scenario: Scenario, pair: _Pair, tolerance: float) -> _Outcome:
    error = largest = 0.0
    for expected, got in zip(scenario.uncached(pair.original), scenario.cached(pair.cached), strict=True):
        known = np.isfinite(expected)
        with np.errstate(invalid="ignore"):
            error = max(error, np.nan_to_num(np.abs(got - expected)[known], nan=np.inf).max(initial=0))
        largest = max(largest, np.abs(expected[known]).max(initial=0))
    if not largest:
        raise Error(f"cannot verify {scenario.name}: the original model yields only NaN, infinity or 0")
    return _Outcome(scenario.name, error, largest, error < tolerance * largest)
