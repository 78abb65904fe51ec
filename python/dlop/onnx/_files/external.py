"""Which files a model may name as its external data. The rule is ONNX Runtime's."""

from pathlib import Path

import onnx_ir as ir

from dlop._core.errors import Error

ROOT = Path("/")


class FoundTensor(ir.ExternalTensor):
    """A tensor in a file that has passed the rule. Its location counts from `ROOT`.

    It has no `base_dir`, with which onnx_ir would apply its own rule and refuse linked files.
    """

    @property
    def path(self) -> str:
        return str(ROOT / self.location)


def is_unloaded(tensor: object) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, FoundTensor)


def find(tensor: ir.ExternalTensor, model: Path) -> FoundTensor:
    """The data must lie under the model's folder or, if the model is a link, under its target's folder."""
    named = model.parent / tensor.location
    try:
        if Path(tensor.location).is_absolute():
            raise ValueError("the location must be relative to the model")
        data = named.resolve(strict=True)
        folders = dict.fromkeys((model.parent.resolve(), model.resolve().parent))
        if not any(map(data.is_relative_to, folders)):
            raise ValueError(f"it must lie under {' or '.join(map(repr, map(str, folders)))}; got '{data}'")
        if not data.is_file():
            raise ValueError("it is not a regular file")
        found = FoundTensor(
            data.relative_to(ROOT),
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )
        size, end = data.stat().st_size, (tensor.offset or 0) + (tensor.length or tensor.nbytes)
        if size < end:
            raise ValueError(f"the file is cut short: it must have at least {end} bytes; got {size}")
        found.numpy()  # Maps the file, and so checks the length against the shape.
    except (OSError, RuntimeError, ValueError) as error:  # Before Python 3.13, a loop of links is the second.
        raise Error(f"cannot read {tensor.name!r}, a weight of '{model}', from '{named}': {error}") from error
    found.release()
    return found
