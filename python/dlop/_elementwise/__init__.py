"""`dlop.elementwise`: an op from a scalar Python function."""

import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

from dlop._build import cache, files
from dlop._core.errors import ArgumentError, Error
from dlop._core.op import Op
from dlop._elementwise._definition import Definition, is_function
from dlop._elementwise._plugin import PluginSource
from dlop._elementwise._reader import Inlinable
from dlop._library import Library, checked_path, load_file


def _definition(given: object, role: str) -> Definition:
    if isinstance(given, Inlinable):
        return given._definition
    function = given.__func__ if isinstance(given, staticmethod) else given
    if not is_function(function):
        raise ArgumentError(f"elementwise: '{role}' must be a Python function; got {type(given).__name__}")
    return Definition(function)


class Elementwise(Inlinable):
    """A scalar function as an op: `f(*arrays, **attributes, out=None)`. It is compiled at first use."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], vjp: Callable[..., Any] | None) -> None:
        definition = _definition(function, "function")
        self._plugin = PluginSource(definition, None if vjp is None else _definition(vjp, "vjp"))
        super().__init__(definition, self._plugin.own_vjp)
        functools.update_wrapper(self, definition.function, updated=())

    @property
    def source(self) -> str:
        """The plugin's C++."""
        return self._plugin.text(self._plugin.name)

    @property
    def _unique_name(self) -> str:
        """ONNX files hold this as their nodes' domain, so it must be the same in every release."""
        return f"{self._plugin.name}_{hashlib.sha256(self.source.encode()).hexdigest()[:8]}"

    @functools.cached_property
    def library(self) -> Library:
        """The loaded plugin, whose op has the function's name. Its own name ends in a hash of the source."""
        plugin = cache.cached_plugin_from_text(self._plugin.name, self._plugin.text(self._unique_name))
        return load_file(plugin, replace=True)

    @functools.cached_property
    def _op(self) -> Op:
        return self.library[self._plugin.name]

    def _compile(self) -> bool:
        return self._op is not None

    # torch.compile runs a function with this mark, where it could not trace the first use of `_op`.
    _compile._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        self._compile()
        return self._op(*arguments, **named)

    def vjp(self, /, *inputs_then_output_grads: Any, **attributes: Any) -> Any:
        """The gradient of the input, or a tuple with one for each input if there are several."""
        return self._op.vjp(*inputs_then_output_grads, **attributes)

    def infer(self, /, *inputs: Any, **attributes: Any) -> Any:
        """The type of each output, as `dlop.library.Op.infer` gives it."""
        return self._op.infer(*inputs, **attributes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a plugin that needs no Python. Its library and its op both have the function's name."""
        target = Path(checked_path(path, "save"))
        with files.scratch_beside(target) as scratch:
            text = self._plugin.text(self._plugin.name, onnx_domain=self._unique_name)
            plugin = cache.cached_plugin_from_text(self._plugin.name, text)
            try:
                files.move_into_place(Path(shutil.copy(plugin, scratch)), target)
            except OSError as error:
                raise Error(f"cannot write '{target}': {error.strerror}") from None

    def __reduce__(self) -> str:
        """Pickled by name and never copied, as a function is."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<dlop elementwise {self.__qualname__}>"


@overload
def elementwise(function: Callable[..., Any], /, *, vjp: Callable[..., Any] | None = None) -> Elementwise: ...
@overload
def elementwise(*, vjp: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(
    function: Callable[..., Any] | None = None, /, *, vjp: Callable[..., Any] | None = None
) -> Elementwise | Callable[[Callable[..., Any]], Elementwise]:
    """Make an op over arrays from a function of floats, with its derivative, for the CPU and CUDA.

    A parameter that has a default, is keyword-only, or is an int or a bool, is an attribute. `vjp` replaces
    the derivative: it takes the inputs, each output's gradient and the attributes, and returns each
    input's gradient.
    """
    return functools.partial(Elementwise, vjp=vjp) if function is None else Elementwise(function, vjp)
