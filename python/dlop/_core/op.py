"""An op as a Python function. The extension does the calling; this adds what describes it."""

import functools
import inspect
import operator
from typing import TYPE_CHECKING, Any, Literal, Self

from dlop import _native
from dlop._core import frameworks, infer, tangents
from dlop._core.errors import ArgumentError

if TYPE_CHECKING:
    from dlop._native import Form


def _documentation(form: "Form") -> str:
    return f"{form['signature']}\n\n{form['doc']}".strip()


@_native.called_natively
class Op(_native.Op):
    """An operator from a library: `op(*inputs, *attributes, out=None)`. A random one takes `key=` too."""

    def __init__(self, handle: object, library: Any) -> None:
        self._handle = handle
        self._library = library
        self._address = str(library.__address__)  # torch.compile would make an int dynamic
        self._forms = _native.describe(handle)
        self.__name__ = self._forms[0]["name"]
        self.__qualname__ = f"{library.__name__}.{self.__name__}"
        self.__doc__ = "\n\n".join(map(_documentation, self._forms))

    # Only tracers run this. Python itself calls the extension.
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        for framework in frameworks.by_name.values():
            if framework.is_tracing():
                return framework.load().route(self)(*arguments, **named)
        return super().__call__(*arguments, **named)

    def infer(self, /, *inputs: Any, **attributes: Any) -> Any:
        """The type of each output, as a `dlop.TensorType`, without running the op.

        Each input is an array, a `dlop.TensorType` or a `(dtype, shape)` pair. A size may be a string,
        which names a symbol. Checks that depend on a symbol are left for the call.
        """
        return infer.infer(self._handle, self._forms, self._by_name(inputs, attributes))

    def jvp(self, /, *inputs_then_tangents: Any, **attributes: Any) -> Any:
        """The tangent of the op's output, or a tuple with one for each output if it has several.

        Pass the inputs, and then a tangent for each input, or None for zeros. If the tangent op also computes
        tangents of `mut` inputs, they follow those of the outputs. This method modifies no input. An output
        that has no tangent gets None. A random op needs the `key` that its forward was given.
        """
        count, odd = divmod(len(inputs_then_tangents), 2)
        if odd or count > len(self._forms[0]["inputs"]):
            raise ArgumentError(
                f"{self.__name__}: jvp takes up to {len(self._forms[0]['inputs'])} inputs and then as many "
                f"tangents, with attributes by name; got {len(inputs_then_tangents)} arguments"
            )
        arguments = self._by_name(inputs_then_tangents[:count], attributes)
        return tangents.jvp(self, self._having("tangent"), arguments, inputs_then_tangents[count:])

    @functools.cached_property
    def _twin(self) -> "Op | None":
        """The same function, with every derivative, if the op is generated."""
        twins = self._library.__twins_of__(self)
        return None if twins is None else next(iter(twins))

    def _having(self, derivative: Literal["backward", "tangent"]) -> "Op":
        """The op to ask for that derivative. Its tensors and attributes lie as this one's do."""
        return self if self._forms[0][derivative] else self._twin or self

    def _by_name(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.__signature__.bind_partial(*positional, **named).arguments
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        form = self._forms[0]
        required = inspect.Parameter.empty
        defaults: dict[str, Any] = {p["name"]: None if p["optional"] else required for p in form["inputs"]}
        defaults |= {a["name"]: required if a["required"] else a["default"] for a in form["attributes"]}
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in defaults.items()
        ]
        keywords = {"out": any(not p["saved"] for p in form["outputs"]), "key": form["draws"] > 0}
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name, taken in keywords.items()
            if taken
        ]
        # Unlike a Python function, an op may have a required attribute after an optional input.
        return inspect.Signature(parameters, __validate_parameters__=False)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Makes `help` show the op as a function."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._library, self.__name__)

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<dlop op {self.__qualname__}{self.__signature__}>"
