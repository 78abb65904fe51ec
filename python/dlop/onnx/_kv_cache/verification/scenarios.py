"""Random tokens, cut into steps, and what a model makes of each step with a cache or without."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from dlop._core.errors import Error
from dlop.onnx._kv_cache.injector import Injection
from dlop.onnx._kv_cache.shapes.interface import declared
from dlop.onnx._kv_cache.shapes.sizes import ENCODER_LENGTHS
from dlop.onnx._operators import Array
from dlop.onnx._sessions import Session


class Scenario:
    """Both ways to run it yield, for each step and output, a row for each token that is not padding."""

    def __init__(self, name: str, steps: list[int], injection: Injection, is_padded: bool = False) -> None:
        self.name, self.steps = name, steps
        self._injection, self._interface = injection, injection.interface
        self._batch = self._interface.batch if isinstance(self._interface.batch, int) else 2
        self._is_padded = is_padded
        self._real = np.ones((self._batch, sum(steps)), bool)
        if is_padded and self._interface.mask:
            self._real[0, :2] = False
        self._random = np.random.default_rng(steps)
        self._feeds = {str(value.name): self._input(value) for value in self._interface.inputs}

    def uncached(self, session: Session) -> Iterator[Array]:
        for start, end in self._bounds():
            yield from self._rows(self._run_whole(session, self._window(0, end)), 0, start, end)

    def cached(self, session: Session) -> Iterator[Array]:
        caches = self._injection.caches
        held = {str(cache.past.name): self._empty(cache.past) for cache in caches}
        for start, end in self._bounds():
            outputs = session.run(self._window(start, end) | held)
            kept = (cache for cache in caches if start == 0 or not cache.is_encoder)
            held |= {str(cache.past.name): outputs[str(cache.present.name)] for cache in kept}
            yield from self._rows(outputs, start, start, end)

    def _bounds(self) -> Iterator[tuple[int, int]]:
        return pairwise(accumulate(self.steps, initial=0))

    def _input(self, value: ir.Value) -> Array:
        assert value.dtype is not None
        interface = self._interface
        shape = [dim if isinstance(dim, int) else self._batch for dim in declared(value)]
        if value in interface.encoder_axes:
            shape[interface.encoder_axes[value]] = ENCODER_LENGTHS[0]
        elif value not in interface.context:
            shape[1] = sum(self.steps)
        array: Array = np.zeros(shape)
        if value is interface.mask:
            array = self._real
        elif value is interface.positions:
            array = np.maximum(self._real.cumsum(1) - 1, 0)
        elif value in interface.context_masks:
            array = np.ones(shape)
            if self._is_padded and len(shape) == 2:
                array[-1, shape[1] // 2 + 1 :] = 0
        elif value.dtype.is_floating_point() and len(shape) > 2:
            array = self._random.normal(size=shape)
        elif value is interface.tokens:
            array = self._random.integers(self._injection.vocabulary, size=shape)
        elif value in interface.encoder_axes:
            array = self._random.integers(2, size=shape)
        return array.astype(value.dtype.numpy())

    def _empty(self, past: ir.Value) -> Array:
        _, heads, _, size = declared(past)
        assert past.dtype is not None and isinstance(heads, int) and isinstance(size, int)
        return np.zeros((self._batch, heads, 0, size), past.dtype.numpy())

    def _window(self, start: int, end: int) -> dict[str, Array]:
        interface, window = self._interface, dict(self._feeds)
        for value in interface.inputs:
            if value not in interface.context:
                name = str(value.name)
                window[name] = window[name][:, 0 if value is interface.mask else start : end]
        return window

    def _run_whole(self, session: Session, feeds: dict[str, Array]) -> dict[str, Array]:
        """Row by row if it must be: PyTorch exports RotaryEmbedding nodes that take only a batch of one."""
        try:
            return session.run(feeds)
        except Error:
            if any(
                isinstance(dim, int) for value in self._interface.inputs for dim in declared(value)[:1] or [0]
            ):
                raise
        rows = [session.run({name: a[row : row + 1] for name, a in feeds.items()}) for row in range(2)]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _rows(self, outputs: dict[str, Array], first: int, start: int, end: int) -> Iterator[Array]:
        """Those from `start` on, of outputs for the tokens from `first` on."""
        for name, layout in self._injection.compared.items():
            output = outputs[str(name)]
            if span := layout.queries:
                by_token = _by_token(output, span.axis, self._batch, end - first)
                output = by_token[:, start - first :][self._real[:, start:end]]
            yield np.atleast_2d(output).astype(np.float64)


def _by_token(output: Array, axis: int, batch: int, length: int) -> Array:
    """As [batch, token, the rest], from [batch, token, ...], [token, batch, ...] or [batch * token, ...]."""
    if output.shape[axis] == length:
        return np.moveaxis(output, axis, 0).reshape(length, batch, -1).swapaxes(0, 1)
    return output.reshape(batch, length, -1)


def plan(injection: Injection, length: int) -> list[Scenario]:
    quarter = length // 4
    scenarios = [
        Scenario("prefill", [length], injection),
        Scenario("single steps", [1, 1, length - 5, 1, 1, 1], injection),
        Scenario("chunks", [quarter, quarter + 1, length - 2 * quarter - 1], injection),
    ]
    if injection.interface.mask or injection.interface.context_masks:
        name = "left padding" if injection.interface.mask else "the encoder's padding"
        scenarios.append(Scenario(name, [3, 1, length - 5, 1], injection, is_padded=True))
    return scenarios
