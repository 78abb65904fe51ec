"""Judges the whole result by the original, in ONNX Runtime with its own optimisations on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dlop._core.errors import Error
from dlop._substitute.report import Report
from dlop.library import Library
from dlop.onnx._operators import Array
from dlop.onnx._sessions import tolerance
from dlop.onnx._substitute.examples import Example
from dlop.onnx._substitute.running import Loadable, Run


class VerifiedReport(Report):
    """The search's report, and then what the whole result's verification has found."""

    def __init__(self, searched: Report, finding: str) -> None:
        vars(self).update(vars(searched))
        self._finding = finding

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self._finding}"


class _Difference(NamedTuple):
    share: float
    error: float
    largest: float
    output: str
    example: str


class Verifier(NamedTuple):
    examples: Sequence[Example]
    plugins: Sequence[Library]
    is_half: bool
    is_quantized: bool

    def verify(self, original: Loadable, result: Loadable, say: Callable[[str], None]) -> str:
        """Returns the finding, or raises an `Error`."""
        # One model is in memory at a time.
        say("running the original in ONNX Runtime")
        expected = list(self._expected(original))
        say("running the result in ONNX Runtime")
        run = Run("the result", result, self.plugins, as_written=self.is_quantized)
        differences = [
            _difference(tensor, after[name], name, example.label)
            for example, before in expected
            for after in [run.run(example.feeds)]
            for name, tensor in before.items()
            if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "biuf"
        ]
        if not any(each.largest for each in differences):
            raise Error("cannot verify the result: the original model yields only NaN, infinity or 0")
        worst = max(differences)
        finding = f"{worst.error:.3g}, in {worst.output!r}, on values of up to {worst.largest:.3g}"
        if worst.share >= tolerance(self.is_quantized, self.is_half):
            raise Error(f"the result differs from the original by {finding}, with {worst.example}")
        return f"Largest error of the whole model: {finding}"

    def _expected(self, original: Loadable) -> Iterator[tuple[Example, dict[str, Array]]]:
        """Some examples may fail: PyTorch exports RotaryEmbedding nodes that take only a batch of one."""
        run, failures = Run("the original", original, self.plugins, as_written=self.is_quantized), []
        for example in self.examples:
            try:
                yield example, run.run(example.feeds)
            except Error as error:
                failures.append(error)
        if len(failures) == len(self.examples):
            raise failures[0]


def _difference(expected: Array, got: Array, output: str, example: str) -> _Difference:
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        raise Error(
            f"the result's {output!r} must be {expected.dtype}{list(expected.shape)}, with {example}; "
            f"got {got.dtype}{list(got.shape)}"
        )
    known = np.isfinite(expected)
    before, after = (each[known].astype(np.float64) for each in (expected, got))
    error = float(np.nan_to_num(np.abs(after - before), nan=np.inf, posinf=np.inf).max(initial=0))
    largest = float(np.abs(before).max(initial=0))
    return _Difference(
        error / largest if largest else np.inf if error else 0, error, largest, output, example
    )
