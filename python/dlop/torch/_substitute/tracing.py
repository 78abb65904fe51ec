"""Runs a function through Dynamo with a search as its backend, alone or within a torch.compile."""

import contextlib
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dlop._core.op import Op
from dlop.torch import _private
from dlop.torch._substitute import rewriting

# A frame after a graph break is traced for each layer that runs it, and for each kind of call.
_MOST_TRACES = 256
# Floats are constants, which makes a call cheaper, until this many graphs suggest that one keeps changing.
_MOST_GRAPHS_WITH_FIXED_FLOATS = 8
_LOG_LEVELS = "debug", "info", "warn"

_by_token: "weakref.WeakValueDictionary[str, rewriting.Rewriter]" = weakref.WeakValueDictionary()
_tokens = map(str, itertools.count())  # Dynamo would make an int dynamic


def _with_own_code(function: Any) -> Any:
    """Dynamo keeps its graphs, its limits and its failures with a function's code."""
    function.__code__ = function.__code__.replace()
    return function


class _Joined:
    """The backend of a graph that another compiler traces, in which a substituted function was inlined."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.starts: list[set[fx.Node]] = []
        self.nodes: dict[rewriting.Rewriter, set[fx.Node]] = {}

    def __call__(self, module: fx.GraphModule, *rest: Any, **named: Any) -> Any:
        for rewrite, nodes in self.nodes.items():
            rewrite(module, nodes)
        return self.backend(module, *rest, **named)


@_private.run_while_tracing
def _mark(token: str, is_start: bool) -> bool:
    """Notes the nodes that are traced between a start and an end."""
    dynamo = _private.dynamo()
    assert dynamo is not None
    tracing = dynamo.tracing()
    if not isinstance(tracing.compiler_fn, _Joined):
        tracing.compiler_fn = _Joined(tracing.compiler_fn)
    joined, nodes = tracing.compiler_fn, set(tracing.graph.nodes)
    if is_start:
        joined.starts.append(nodes)
    else:
        joined.nodes.setdefault(_by_token[token], set()).update(nodes - joined.starts.pop())
    return True


class Substitution:
    """`call` is `function` with the ops put in."""

    def __init__(self, function: Callable[..., Any], ops: Sequence[Op]) -> None:
        self._function, self._rewrite = function, rewriting.Rewriter(ops)
        self.report = self._rewrite.search.report
        self._compiled: list[tuple[Any, Callable[..., Any]]] = []  # for each backend that follows ours
        self._dynamo = dynamo = _private.dynamo()
        self._loggers = {each for name, each in vars(logging.Logger).items() if name.startswith(_LOG_LEVELS)}
        token = next(_tokens)
        _by_token[token] = self._rewrite
        run = torch.compiler.disable(self._run)  # type: ignore[no-untyped-call]
        running_callback = dynamo.callback if dynamo else None

        def call(*args: Any, **kwargs: Any) -> Any:
            if running_callback is None:
                return run(None, args, kwargs)
            if not torch.compiler.is_dynamo_compiling():
                return run(running_callback(), args, kwargs)
            # Dynamo cannot break a graph within a `try`. It then lets this frame take the path above.
            _mark(token, True)
            try:
                return function(*args, **kwargs)
            finally:
                _mark(token, False)

        self.call = _with_own_code(call)

    def _compile(self, then: Any) -> Callable[..., Any]:
        function, rewrite = self._function, self._rewrite

        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def substitute(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            rewrite(module)
            if then is not None:
                return then(module, inputs)
            rewriting.run_checkpoints_eagerly(module)
            return module.forward

        settings: dict[str, Any] = {"dynamic": True if then is None else getattr(then, "dynamic", None)}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            settings["isolate_recompiles"] = True
        compiled: Callable[..., Any] = torch.compile(_with_own_code(entry), backend=substitute, **settings)
        self._compiled.append((then, compiled))
        return compiled

    def _settings(self, is_alone: bool) -> dict[str, Any]:
        """A graph break can cut a region in two, and one within a checkpoint hides it all from Dynamo."""
        settings = {
            "reorderable_logging_functions": self._loggers,
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        }
        own = {
            "recompile_limit": _MOST_TRACES,
            "accumulated_recompile_limit": 16 * _MOST_TRACES,
            "specialize_float": self._rewrite.num_graphs < _MOST_GRAPHS_WITH_FIXED_FLOATS,
            # Or a later hook would never run, and a parameter's new dtype or requires_grad would go unseen.
            "skip_nnmodule_hook_guards": False,
            "skip_tensor_guards_with_matching_dict_tags": False,
            "use_recursive_dict_tags_for_guards": False,
            "optimize_ddp": False,  # it splits graphs for the sake of a compiled backward
        }
        return {**settings, **own} if is_alone else settings

    def _run(self, callback: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        then = _private.Dynamo.backend_of(callback)
        compiled = next((each for backend, each in self._compiled if backend == then), None) or self._compile(
            then
        )
        settings: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._dynamo:
            settings = self._dynamo.settings(**self._settings(is_alone=then is None))
        with settings:
            return compiled(*args, **kwargs)
