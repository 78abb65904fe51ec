"""The whole of a substitution: prepare, survey, search, rewrite and verify."""

import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
from onnx_ir.passes import common as passes

from dlop import _library
from dlop._core.errors import ArgumentError, Error
from dlop._core.op import Op
from dlop._substitute.ops import ops_of
from dlop._substitute.report import Report
from dlop._substitute.search import Search
from dlop.library import Library
from dlop.onnx._files.checker import accept, check
from dlop.onnx._files.external import is_unloaded
from dlop.onnx._files.storage import EditableModel, ModelFile
from dlop.onnx._refusal import refusing_invalid
from dlop.onnx._substitute.dataflow import Dataflow
from dlop.onnx._substitute.evaluation import Evaluator
from dlop.onnx._substitute.rewrite import rewrite
from dlop.onnx._substitute.rotary import SpelledRotations
from dlop.onnx._substitute.running import Loadable, loadable, unseeded
from dlop.onnx._substitute.survey import Survey
from dlop.onnx._substitute.verification import VerifiedReport, Verifier

_logger = logging.getLogger("dlop.onnx")
_QUANTIZED = re.compile("Q(uantize)?Linear|DynamicQuantize")
Progress = Callable[[str], None]


def substitute(
    model: onnx.ModelProto,
    ops: object,
    *,
    sizes: Mapping[str, int] | None = None,
    report: Callable[[Report], object] | None = None,
) -> onnx.ModelProto:
    """Returns a new model, in which `ops` replace the regions that compute what they do.

    `ops` is an op, a generated function, a library or a list of those. `sizes` gives, by name, the dynamic
    sizes that must have a certain value for the model to run. `report` is called with the report.
    """
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentError(
            "substitute: 'model' must be an onnx.ModelProto, as onnx.load returns; "
            f"got {type(model).__name__}. For a path, use substitute_file"
        )
    editable = EditableModel(model)
    if any(map(is_unloaded, editable.external_tensors())):
        raise ArgumentError(
            "substitute: the external data of 'model' is not loaded, so it cannot run; use substitute_file"
        )
    job = _Job(editable, ops_of(ops, "substitute"), _logger.debug)
    original = job.snapshot()
    if verifier := job.edit(sizes or {}):
        job.verify(verifier, original, job.snapshot())
    _logger.info("%s", job.report)
    if report:
        report(job.report)
    return editable.serialize()


def substitute_file(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    ops: object,
    *,
    sizes: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> Report:
    """As `substitute`, from file to file, for a model of any size. Returns the report.

    It writes only when all has succeeded. External weights go to `destination` + ".data". `progress` is
    called with a line of text for each stage.
    """
    chosen, say = ops_of(ops, "substitute_file"), progress or _logger.debug
    source, destination = (
        Path(_library.checked_path(each, "substitute_file")) for each in (source, destination)
    )
    say(f"reading {source}")
    file = ModelFile(source)
    file.check_destination(destination)
    job = _Job(file, chosen, say)
    # The files themselves are run, unless their random nodes need seeds.
    is_random = bool(unseeded(file, job.plugins))
    original = job.snapshot() if is_random else Loadable(file.original, {})
    verifier = job.edit(sizes or {})
    result = job.snapshot() if is_random else None
    say(f"writing {destination}")
    with file.staged(destination) as draft:
        if verifier:
            job.verify(verifier, original, result or Loadable(draft, {}))
    return job.report


class _Job:
    def __init__(self, editable: EditableModel, ops: list[Op], say: Progress) -> None:
        self._editable, self._say = editable, say
        self._search = Search(ops, self._searched)
        self._said = ("", 0)
        self.report = self._search.report
        self.plugins = _plugins(editable, ops)
        accept(editable.model)

    def snapshot(self) -> Loadable:
        return loadable(self._editable.copy(), self.plugins)

    def edit(self, sizes: Mapping[str, int]) -> Verifier | None:
        """None if no region is replaced."""
        model, fallbacks = self._editable.model, {each.__name__ for each in self.plugins}
        if model.functions:
            with refusing_invalid():
                passes.InlinePass(lambda function: function.domain not in fallbacks)(model)
        passes.RemoveUnusedNodesPass()(model)
        self._say("running the model for its shapes")
        surveyed = functools.partial(Survey, self._editable, self.plugins, sizes)
        rotations = SpelledRotations(model.graph, surveyed)
        survey = surveyed()
        flow = Dataflow(model, survey)
        sites = self._search.run(flow.graph, Evaluator(model.opset_imports[""], flow.sizes))

        rotations.restore({node.source.node for region, _ in sites for node in region.nodes})
        rewrite(model, flow, sites)
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
        check(model, "the result")
        is_half = any(value.dtype == "f16" and value.producer for value in survey.values.values())
        is_quantized = any(_QUANTIZED.match(node.op_type) for node in self._editable.nodes())
        return Verifier(survey.examples, self.plugins, is_half, is_quantized) if sites else None

    def verify(self, verifier: Verifier, original: Loadable, result: Loadable) -> None:
        try:
            self.report = VerifiedReport(self.report, verifier.verify(original, result, self._say))
        except Error as error:
            raise Error(f"verification failed, so nothing was written: {error}") from error

    def _searched(self, stage: str, done: int, total: int) -> None:
        if (mark := (stage, 4 * done // total)) != self._said:
            self._said = mark
            self._say(f"{stage} {done}/{total}")


def _plugins(editable: EditableModel, ops: list[Op]) -> list[Library]:
    """Those of the ops, and the loaded ones whose nodes the model has."""
    domains = {node.domain for node in editable.nodes()}
    found = {lib.__name__: lib for lib in _library.by_address.values() if lib.__name__ in domains}
    found |= {op._library.__name__: op._library for op in ops}
    for op in ops:
        if (other := found[op._library.__name__]) is not op._library:
            raise ArgumentError(
                f"substitute: a node's domain is its library's name, so those must differ; got "
                f"'{other.__name__}' from both {op._library.__file__!r} and {other.__file__!r}"
            )
    return list(found.values())
