"""How a model that cannot be rewritten is turned down."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from dlop._core.errors import Error


class UnsupportedModelError(Error):
    """The model is damaged, or cannot be rewritten in a way that would leave its results unchanged."""

    __module__ = "dlop.onnx"


def describe(node: ir.Node) -> str:
    operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    if node.name:
        return f"node {node.name!r} ({operator})"
    return f"the {operator} node that makes {node.outputs[0].name!r}"


@contextlib.contextmanager
def refusing_invalid(what: str = "the model") -> Iterator[None]:
    """For calls into onnx and onnx_ir that fail only on a damaged model."""
    try:
        yield
    except (onnx.checker.ValidationError, ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while isinstance(cause, ir.serde.SerdeError) and cause.__cause__:
            cause = cause.__cause__
        raise UnsupportedModelError(f"{what} is not valid ONNX: {' '.join(str(cause).split())}") from error
