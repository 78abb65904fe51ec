"""Decides whether a call may replace a region, by trying both on many inputs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dlop._substitute import fitting, sizes
from dlop._substitute.adapter import Adapter, Array, Call
from dlop._substitute.branches import Branches, at_shifts
from dlop._substitute.comparison import Difference, Measure, largest
from dlop._substitute.graph import Kind, Region, Sizes
from dlop._substitute.trials import FORMATS, Sampler, Trial

_NUDGES = 6


class Verdict(NamedTuple):
    error: float
    why_not: str | None = None
    passed: int = 0  # trials
    even: frozenset[str] = frozenset()  # as in Call


class _Refusal(Exception):
    pass


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


class _Check:
    """All the trials, with every float in the dtype `floats`, or in its own."""

    def __init__(
        self, region: Region, call: Call, first: Sizes, floats: str | None, adapter: Adapter
    ) -> None:
        self._region, self._call, self._first, self._floats, self._adapter = (
            region,
            call,
            first,
            floats,
            adapter,
        )
        self._sampler = Sampler(region, first, floats)
        self._branches = Branches(region, first, floats, adapter, self._sampler)
        made = [value for node in region.nodes for value in node.outputs if not value.is_constant]
        own = [value.dtype for value in made if value.is_float] or ["f32"]
        self._dtype = floats or max(own, key=lambda each: FORMATS[each].unit)
        self._differentiated = [value for value in region.outputs if value.needs_grad]
        names = {
            each.at: p["name"]
            for p, each in zip(call.op._forms[0]["inputs"], call.inputs, strict=True)
            if each
        }
        self._subjects = ["the results"] * len(region.outputs)
        self._subjects += [
            f"the gradients of '{names[at]}'" for at, x in enumerate(region.inputs) if x.needs_grad
        ]
        self._usual_leeway: dict[int, float] = {}
        self._was_finite = self._is_positive = False
        self.error, self.passed, self.even = 0.0, 0, set[str]()

    def _nudged(self, trial: Trial, unit: float, cotangents: list[Array] | None) -> list[Array]:
        """The exact results for inputs that are one rounding away: no algorithm need do better."""

        def nudge(array: Array) -> Array:
            if array.dtype != np.float64:
                return array
            return np.asarray(array * (1 + 2 * unit * self._sampler.random.uniform(-1, 1, array.shape)))

        inputs, nudged = [*map(nudge, trial.inputs)], cotangents and [*map(nudge, cotangents)]
        return self._adapter.run(self._region, inputs, self._region.outputs, trial.sizes, "f64", nudged)

    def _results(self, trial: Trial, cotangents: list[Array] | None) -> list[list[Array]] | None:
        """The op's, the exact ones and the region's own. None for inputs that the model cannot meet."""
        region, call = self._region, self._call
        try:
            exact, own = (
                self._adapter.run(region, trial.inputs, region.outputs, trial.sizes, floats, cotangents)
                for floats in ("f64", self._floats)
            )
        except Exception as error:
            if trial.may_be_invalid:
                return None
            raise _Refusal(f"it cannot be run alone {trial.name}: {_first_line(error)}") from None
        try:
            return [self._adapter.call(region, call, trial.inputs, self._floats, cotangents), exact, own]
        except Exception as error:
            raise _Refusal(f"the op fails {trial.name}: {_first_line(error)}") from None

    def _try(self, trial: Trial) -> bool:
        """Whether the region takes these inputs. Raises if the op then differs."""
        cotangents = None
        if self._differentiated and trial.gradient_scale:
            draws = ((each, self._sampler.normal(each, trial.sizes)) for each in self._differentiated)
            cotangents = [self._sampler.fit(each, x * trial.gradient_scale) for each, x in draws]
        if self._adapter.guards_sizes and not fitting.takes(self._call, self._region, trial.sizes):
            return True
        if (results := self._results(trial, cotangents)) is None:
            return False
        trial.is_exact &= bool(self._branches)
        count = len(self._region.outputs)
        is_finite = all(np.isfinite(each).all() for some in results[1:] for each in some[:count])
        self._was_finite |= is_finite
        self._is_positive |= trial.is_ordinary and not is_finite
        length = max(max(value.shape_at(trial.sizes), default=1) for value in self._region.values)
        measure, nudged = Measure(self._dtype, length), list[list[Array]]()

        def compare(at: int) -> Difference:
            got, exact, own = (some[at] for some in results)
            noise = max(
                (largest(some[at] - exact) for some in nudged if exact.dtype == np.float64), default=0
            )
            if (
                at >= count and trial.scale >= 1
            ):  # a gradient that saturates is a difference of ordinary terms
                noise = max(noise, self._usual_leeway.get(at, 0) * min(trial.gradient_scale or 1, 1) / 2)
            return measure.compare(got, exact, own, trial, at >= count, noise)

        for at in range(len(results[0]) if is_finite else count):
            while not (difference := compare(at)).passes:
                if at >= count and not trial.is_exact and self._branches.is_touched(trial):
                    return True  # by chance, and the trials at the edges compare the slopes there
                if len(nudged) == _NUDGES or trial.is_exact:
                    within = f" in {self._floats}" if self._floats else ""
                    raise _Refusal(f"{self._subjects[at]} differ{within} {trial.name}: {difference}")
                nudged.append(self._nudged(trial, measure.unit, cotangents))
            if at < count and measure.has_a_floor(results[0][at], results[1][at], results[2][at], trial):
                raise _Refusal(f"the results differ {trial.name}: one is 0 where the other is only small")
            if trial.is_ordinary:
                self._usual_leeway.setdefault(at, difference.leeway)
                self.error = max(self.error, difference.error)
        self._branches.note(trial)
        self.passed += 1
        return True

    def _try_at(self, at: Sizes, examples: Mapping[str, int]) -> bool:
        """Whether the region runs at these sizes."""
        try:
            shapes = [value.shape_at(at) for value in self._region.values]
        except ArithmeticError:
            return False
        odd = {symbol for symbol in sizes.lengths(self._region) if at[symbol] % 2}
        if odd & self.even or not all(
            0 < math.prod(shape) <= 4 * sizes.MOST and min(shape, default=1) > 0 for shape in shapes
        ):
            return False
        try:
            return self._try(self._sampler.at(at, self._is_positive))
        except _Refusal:
            # Two ways to halve a row may differ only if its length is odd, which a guard can rule out.
            if not odd or not self._adapter.guards_sizes or any(examples[symbol] % 2 for symbol in odd):
                raise
            self.even |= odd
            return False

    def _try_sizes(self, examples: Mapping[str, int]) -> None:
        # A tracer that guards sizes traces a size of 1 anew.
        for at in sizes.other_sizes(self._region, self._first, examples, 1 + self._adapter.guards_sizes):
            self._try_at(at, examples)
        for ways in sizes.sizes_past_bounds(self._region, self._first):
            if not sum(self._try_at(at, examples) for at in ways):
                raise _Refusal("it may compute something else at larger sizes, which could not be tried")

    def run(self, examples: Mapping[str, int], is_about_rounding: bool) -> None:
        """If it is only about rounding, another check has already tried the formula."""
        sampler, call = self._sampler, self._call
        for trial in itertools.chain(sampler.ordinary(), sampler.integers(call), sampler.scales()):
            self._try(trial)
        if not is_about_rounding:
            for trial in itertools.chain(
                sampler.special(call), sampler.non_finite(), self._branches.trials()
            ):
                self._try(trial)
            if node := self._branches.untried():
                raise _Refusal(f"no trial took each branch of its {node.operation}")
            for trial in at_shifts(self._region, self._first, self._floats, self._adapter, sampler):
                self._try(trial)
        self._try_sizes(examples)
        if not self._was_finite:
            raise _Refusal("no trial gave finite results")


def _rounds_on_purpose(region: Region) -> bool:
    """Whether it casts to 16 bits between wider tensors, as a simulation of rounding does."""
    border = {value.dtype for value in region.inputs + region.outputs}
    casts = (node for node in region.nodes if node.kind is Kind.MOVE and node.inputs)
    made = {each.outputs[0].dtype for each in casts if each.outputs[0].dtype != each.inputs[0].dtype}
    return bool(made & {"f16", "bf16"} - border)


def _checks(region: Region, call: Call, first: Sizes) -> Iterator[tuple[Call, str | None]]:
    """Coarse rounding would hide a constant that is slightly off, so the first check is in f32."""
    floats = {value.dtype for value in region.values if value.is_float}
    own = {each.dtype for each in call.inputs if each} & FORMATS.keys()
    if floats & {"f16", "bf16"}:
        for dtype in "f32", "f64":
            wide = Call(
                call.op,
                fitting.retyped(call.inputs, dtype),
                call.attributes,
                tuple(filter(None, fitting.retyped(call.outputs, dtype))),
            )
            if fitting.takes(wide, region, first):
                yield wide, dtype
                break
        else:
            if own & {"f16", "bf16"}:
                raise _Refusal("the op has no kernel for f32, without which a constant 0.1% off would pass")
    yield call, None


def verify(
    region: Region, call: Call, first: Sizes, examples: Mapping[str, int], adapter: Adapter
) -> Verdict:
    if _rounds_on_purpose(region):
        return Verdict(math.inf, "it rounds an intermediate value to 16 bits, which the op would not")
    checks: list[_Check] = []
    try:
        for each, floats in _checks(region, call, first):
            checks.append(_Check(region, each, first, floats, adapter))
            checks[-1].run(examples, len(checks) > 1)
    except _Refusal as refusal:
        return Verdict(math.inf, str(refusal), sum(check.passed for check in checks))
    return Verdict(checks[-1].error, even=frozenset().union(*(check.even for check in checks)))
