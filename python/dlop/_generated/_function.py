"""What `dlop.elementwise` and `dlop.rowwise` return."""

import functools
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any, Protocol

from dlop._build import cache, files
from dlop._core.errors import ArgumentError, Error
from dlop._core.op import Op
from dlop._generated._definition import Definition, is_function
from dlop._generated._reader import Inlinable, OwnVjp
from dlop._library import Library, checked_path, load_file


class Source(Protocol):
    name: str  # the op's
    identity: str  # ONNX files hold its hash, so it must be the same in every release

    def text(self, library: str, onnx_domain: str | None = None) -> str:
        """The plugin's C++. With `onnx_domain`, ONNX Runtime's bridge serves the op under that domain too."""


def definition_of(given: object, decorator: str, role: str) -> Definition:
    if isinstance(given, Inlinable):
        return given._definition
    function = given.__func__ if isinstance(given, staticmethod) else given
    if not is_function(function):
        is_signature = decorator == "elementwise" and isinstance(given, str)
        advice = ". It takes no signature: write just @dlop.elementwise" if is_signature else ""
        raise ArgumentError(
            f"{decorator}: '{role}' must be a Python function; got {type(given).__name__}{advice}"
        )
    return Definition(function)


class Generated(Inlinable):
    """A function as an op: `f(*arrays, **attributes, out=None)`. It is compiled at first use."""

    __name__: str
    __qualname__: str

    def __init__(
        self, definition: Definition, source: Source, by_element: bool, own_vjp: OwnVjp | None = None
    ) -> None:
        self._plugin = source
        super().__init__(definition, by_element, own_vjp)
        functools.update_wrapper(self, definition.function, updated=())

    @property
    def source(self) -> str:
        """The plugin's C++."""
        return self._plugin.text(self._plugin.name)

    @property
    def _unique_name(self) -> str:
        """The domain of its ONNX nodes."""
        return f"{self._plugin.name}_{hashlib.sha256(self._plugin.identity.encode()).hexdigest()[:8]}"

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

    def jvp(self, /, *inputs_then_tangents: Any, **attributes: Any) -> Any:
        """The tangent of the output, or a tuple with one for each output if there are several."""
        return self._op.jvp(*inputs_then_tangents, **attributes)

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
        return f"<dlop {'elementwise' if self._by_element else 'rowwise'} {self.__qualname__}>"
