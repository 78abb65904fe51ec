"""Runs a cached model beside its original in ONNX Runtime."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from dlop._errors import Error
from dlop.library import Library
from dlop.onnx._kv_cache.files.external import ROOT
from dlop.onnx._kv_cache.files.storage import ModelFile
from dlop.onnx._kv_cache.injector import Injection
from dlop.onnx._kv_cache.shapes.interface import cache_names, declared
from dlop.onnx._kv_cache.shapes.operators import Array
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnxruntime import register

_LONGEST_RUN = 24
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Scenario(NamedTuple):
    name: str
    steps: list[int]
    is_padded: bool = False


class Outcome(NamedTuple):
    scenario: str
    error: float
    largest_output: float
    is_acceptable: bool


class Verifier:
    def __init__(
        self, injection: Injection, original: ModelFile, cached: Path, plugins: Sequence[Library]
    ) -> None:
        self._injection = injection
        self._plugins = plugins
        self._interface = injection.interface
        options = self._options()
        if isinstance(original.original, bytes):
            options.add_session_config_entry(_DATA_FOLDER, str(ROOT))
        self._original = _Runner("the original model", original.original, options)
        self._cached = _Runner("the cached model", cached, self._options())
        self._random = np.random.default_rng(0)
        self.scenarios = self._plan()

    def run(self, scenario: Scenario) -> Outcome:
        error = largest = 0.0
        for expected, got in self._pairs(scenario):
            known = np.isfinite(expected)
            with np.errstate(invalid="ignore"):
                error = max(error, np.nan_to_num(np.abs(got - expected)[known], nan=np.inf).max(initial=0))
            largest = max(largest, np.abs(expected[known]).max(initial=0))
        if not largest:
            raise Error(f"cannot verify {scenario.name}: the original model yields only NaN, infinity or 0")
        return Outcome(scenario.name, error, largest, error < self._tolerance(scenario) * largest)

    def _options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Fused integer kernels round in their own ways, and the two graphs would be fused differently.
        if self._injection.is_quantized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        for plugin in self._plugins:
            register(plugin, options)
        return options

    def _tolerance(self, scenario: Scenario) -> float:
        """Over the largest output. In a quantised model, one rounding may fall the other way."""
        injection = self._injection
        if injection.is_dynamic and len(scenario.steps) > 1:
            return math.inf
        return 0.1 if injection.is_quantized else 0.03 if injection.is_half else 1e-3

    def _plan(self) -> list[Scenario]:
        length = _LONGEST_RUN
        try:
            list(self._pairs(Scenario("the longest run", [1, length - 1])))
        except Error:
            length = max(LENGTHS)  # The model's context may be that short, or it may rescale that early.
        quarter = length // 4
        scenarios = [
            Scenario("prefill", [length]),
            Scenario("single steps", [1, 1, length - 5, 1, 1, 1]),
            Scenario("chunks", [quarter, quarter + 1, length - 2 * quarter - 1]),
            Scenario("left padding", [3, 1, length - 5, 1], is_padded=True),
        ]
        return [each for each in scenarios if self._interface.mask or not each.is_padded]

    def _inputs(self, length: int, is_padded: bool) -> dict[str, Array]:
        interface = self._interface
        batch = interface.batch if isinstance(interface.batch, int) else 2
        mask = np.ones((batch, length), np.int64)
        mask[0, : 2 * is_padded] = 0
        feeds = {}
        for value in filter(
            None, (*interface.per_token, interface.mask, interface.positions, *interface.fixed)
        ):
            assert value.name is not None and value.dtype is not None
            shape = value.shape.numpy() if value.shape and value in interface.fixed else (batch, length)
            array: Array = np.zeros(shape)
            if value is interface.mask:
                array = mask
            elif value is interface.positions:
                array = np.maximum(mask.cumsum(1) - 1, 0)
            elif value is interface.tokens and value.dtype.is_floating_point():
                array = self._random.normal(size=(*shape, int(str(declared(value)[2]))))
            elif value is interface.tokens:
                array = self._random.integers(self._injection.vocabulary, size=shape)
            feeds[value.name] = array.astype(value.dtype.numpy())
        return feeds

    def _window(self, feeds: dict[str, Array], start: int, end: int) -> dict[str, Array]:
        interface = self._interface
        window = dict(feeds)
        for value in filter(None, (*interface.per_token, interface.positions, interface.mask)):
            window[str(value.name)] = feeds[str(value.name)][:, 0 if value is interface.mask else start : end]
        return window

    def _uncached(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Row by row if it must be: PyTorch exports RotaryEmbedding nodes that take only a batch of one."""
        try:
            return self._original.run(feeds)
        except Error:
            if isinstance(self._interface.batch, int) or self._interface.fixed:
                raise
        rows = [self._original.run({name: a[row : row + 1] for name, a in feeds.items()}) for row in range(2)]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _pairs(self, scenario: Scenario) -> Iterator[tuple[Array, Array]]:
        """Each output of each step, for the tokens that are not padding: the original's, then the cached."""
        feeds = self._inputs(sum(scenario.steps), scenario.is_padded)
        batch = len(feeds[str(self._interface.tokens.name)])
        cache = {str(past.name): _empty(past, batch) for past in self._injection.cache}
        names = [cache_names(layer, part) for layer in range(len(cache) // 2) for part in ("key", "value")]
        for start, end in pairwise(accumulate(scenario.steps, initial=0)):
            outputs = self._cached.run(self._window(feeds, start, end) | cache)
            cache = {past: outputs.pop(present) for past, present in names}
            references = self._uncached(self._window(feeds, 0, end))
            mask = self._interface.mask
            real = feeds[str(mask.name)][:, start:end] if mask else np.ones((batch, end - start))
            for name, layout in self._injection.compared.items():
                expected, got = references[str(name)], outputs[str(name)]
                if span := layout.queries:
                    expected = _by_token(expected, span.axis, batch, end)[:, start:][real != 0]
                    got = _by_token(got, span.axis, batch, end - start)[real != 0]
                yield expected.astype(np.float64), got.astype(np.float64)


def _by_token(output: Array, axis: int, batch: int, length: int) -> Array:
    """As [batch, token, the rest], from [batch, token, ...], [token, batch, ...] or [batch * token, ...]."""
    if output.shape[axis] == length:
        return np.moveaxis(output, axis, 0).reshape(length, batch, -1).swapaxes(0, 1)
    return output.reshape(batch, length, -1)


def _empty(past: ir.Value, batch: int) -> Array:
    _, heads, _, size = declared(past)
    assert past.dtype is not None and isinstance(heads, int) and isinstance(size, int)
    return np.zeros((batch, heads, 0, size), past.dtype.numpy())


class _Runner:
    """A session whose failures, which have no common class, say which model failed."""

    def __init__(self, label: str, model: Path | bytes, options: onnxruntime.SessionOptions) -> None:
        self._label = label
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise self._failure("load", error) from error

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise self._failure("run", error) from error

    def _failure(self, verb: str, error: Exception) -> Error:
        hint = "--no-verify skips this"
        if "not a registered function/op" in str(error):
            hint = f"--with Y.so gives it a plugin's ops; {hint}"
        return Error(
            f"cannot verify the result, so nothing was written ({hint}): "
            f"ONNX Runtime cannot {verb} {self._label}: {str(error).strip()}"
        )
