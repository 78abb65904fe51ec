"""Tries each call that fits a region on one input, to find the few that are worth verifying."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from dlop._core import dtypes
from dlop._core.op import Op
from dlop._substitute import fitting, sizes
from dlop._substitute.adapter import Adapter, Array, Call
from dlop._substitute.comparison import largest
from dlop._substitute.graph import Region, Sizes
from dlop._substitute.ops import runs_on
from dlop._substitute.trials import Sampler

_ALIKE = 2e-2
_MOST_CALLS = 12  # that are verified for one region and op


class Sample(NamedTuple):
    sizes: Sizes
    inputs: list[Array]
    outputs: list[Array]


class Screened(NamedTuple):
    alike: list[Call]  # the likeliest first
    error: float  # the least of any call; infinite if none fits
    sizes: Sizes


def _error(got: Array, exact: Array) -> float:
    if got.shape != exact.shape or not np.isfinite(got).all():
        return 1e9
    return largest(np.asarray(np.subtract(got, exact, dtype=np.float64))) / (largest(exact) or 1.0)


class Screen:
    """For the regions of one graph."""

    def __init__(self, adapter: Adapter, examples: Mapping[str, int]) -> None:
        self._adapter, self.examples = adapter, examples
        self._sampled: Region | None = None
        self._samples: dict[int, Sample | None] = {}
        self._fits: dict[Hashable, list[Call]] = {}

    def calls(self, op: Op, region: Region) -> list[Call]:
        ends = [value.producer for value in region.outputs if value.producer and value.producer.totals]
        key = (
            op,
            *((value.dtype, value.shape) for value in region.inputs),
            len(region.inputs),
            *((value.dtype, value.shape) for value in region.outputs),
            *(node.window for node in region.nodes if node.window),
            *(node.key for node in ends),
            repr(fitting.settings(op, region, free=False)),
        )
        if key not in self._fits:
            self._fits[key] = fitting.fitting_calls(op, region, dict(self.examples.items()))
        return self._fits[key]

    def _sample(self, region: Region, at: Sizes) -> Sample | None:
        with contextlib.suppress(Exception):  # it may not run at these sizes
            sampler = Sampler(region, at, "f32")
            for inputs in sampler.inputs({}), sampler.fractions():
                outputs = self._adapter.run(region, inputs, region.outputs, at, "f64")
                fits = [each.shape for each in outputs] == [value.shape_at(at) for value in region.outputs]
                is_empty = not all(each.size for each in (*inputs, *outputs))  # then any op would agree
                if fits and not is_empty and all(np.isfinite(each).all() for each in outputs):
                    return Sample(at, inputs, outputs)
        return None

    def _sample_for(self, calls: list[Call], region: Region) -> Sample | None:
        """At the first sizes that both the region and the op take."""
        if self._sampled is not region:  # all ops are tried on one region before the next
            self._sampled, self._samples = region, {}
        for place, at in enumerate(sizes.first_sizes(region, self.examples)):
            if any(fitting.takes(call, region, at) for call in calls):
                if place not in self._samples:
                    self._samples[place] = self._sample(region, at)
                if self._samples[place]:
                    return self._samples[place]
        return None

    def _run(self, region: Region, call: Call, inputs: list[Array]) -> list[Array]:
        if not runs_on(call.op, "cpu") or any(x and x.dtype == "bf16" for x in call.inputs):
            return self._adapter.call(region, call, inputs, None)
        taken = [
            x and fitting.stepped(inputs[x.at].astype(dtypes.to_numpy(x.dtype)), x.steps, inputs, ())
            for x in call.inputs
        ]
        results = call.op(*taken, **call.attributes)
        results = results if isinstance(results, tuple) else (results,)
        return [fitting.stepped(results[each.at], each.steps, inputs, taken) for each in call.outputs]

    def __call__(self, op: Op, region: Region) -> Screened:
        calls = self.calls(op, region)
        if (sample := self._sample_for(calls, region)) is None:
            return Screened([], math.inf, {})
        errors: list[tuple[float, Call]] = []
        for setting in fitting.settings(op, region, free=True):
            for fit in calls:
                call = dataclasses.replace(fit, attributes=fit.attributes | setting)
                with contextlib.suppress(Exception):  # the op may refuse these attributes or values
                    errors.append(
                        (max(map(_error, self._run(region, call, sample.inputs), sample.outputs)), call)
                    )
        least = min((error for error, _ in errors), default=math.inf)

        def rank(each: tuple[float, Call]) -> tuple[float, int]:
            """Errors that rounding explains are ties, which go to the attributes that the region spells."""
            return max(each[0], 1e-6), sum(
                value not in region.numbers for value in each[1].attributes.values()
            )

        alike = sorted((each for each in errors if each[0] < min(_ALIKE, 4 * least + 1e-5)), key=rank)
        return Screened([call for _, call in alike[:_MOST_CALLS]], least, sample.sizes)
