"""Models as protobufs and as files. Weights are shared or streamed, and never converted."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dlop._build.files import move_into_place, scratch_beside
from dlop._core.errors import Error
from dlop.onnx._files.external import find
from dlop.onnx._refusal import refusing_invalid

# Smaller tensors stay in the graph's file, where shape inference looks for them.
_SMALLEST_EXTERNAL_BYTES = 1024
# Protobuf stops at 2 GiB, and new nodes need some room.
_LARGEST_INLINE_BYTES = 2_000_000_000


class EditableModel:
    """A model in onnx_ir, which has no sparse weights: they are inputs until it is serialized."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        with refusing_invalid():
            self.model = ir.serde.deserialize_model(proto)
        self._sparse = {sparse.values.name: sparse for sparse in proto.graph.sparse_initializer}
        for value in dict.fromkeys(value for node in self.model.graph for value in node.inputs):
            if value and (sparse := self._sparse.get(value.name)):
                value.dtype, value.shape = ir.DataType(sparse.values.data_type), ir.Shape(sparse.dims)
                self.model.graph.inputs.append(value)

    def serialize(self) -> onnx.ModelProto:
        with refusing_invalid():
            proto = ir.serde.serialize_model(self.model)
        for value in [value for value in proto.graph.input if value.name in self._sparse]:
            proto.graph.input.remove(value)
            proto.graph.sparse_initializer.append(self._sparse[value.name])
        return proto

    def as_bytes(self) -> bytes:
        return bytes(self.serialize().SerializeToString())

    def copy(self) -> Self:
        """With a graph of its own, and the same weights."""
        other = copy.copy(self)
        other.model = self.model.clone()
        return other

    def external_tensors(self) -> list[ir.ExternalTensor]:
        stored = [value.const_value for value in self._initializers()]
        stored += [attribute.value for node in self.nodes() for attribute in node.attributes.values()]
        return [tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)]

    def _initializers(self) -> Iterator[ir.Value]:
        return (value for graph in self.model.graphs() for value in graph.initializers.values())

    def nodes(self) -> Iterator[ir.Node]:
        bodies: list[ir.Graph | ir.Function] = [self.model.graph, *self.model.functions.values()]
        return (node for body in bodies for node in body.all_nodes())


class ModelFile(EditableModel):
    def __init__(self, path: Path) -> None:
        _require_utf8(path)
        try:
            super().__init__(onnx.load(path, format="protobuf", load_external_data=False))
        except DecodeError as error:
            raise Error(f"'{path}' is not an ONNX model, or is cut short") from error
        self.path = path
        self._replace_external(lambda tensor: find(tensor, path))
        tensors = self.external_tensors()
        self._files = [path, *{Path(tensor.path) for tensor in tensors}]
        self._is_split = bool(tensors) or path.stat().st_size > _LARGEST_INLINE_BYTES
        self.original: Path | bytes = path
        """The unedited model, as ONNX Runtime can load it: it reads no size or index from external data."""
        if any(tensor.nbytes < _SMALLEST_EXTERNAL_BYTES for tensor in tensors):
            self._replace_external(_loaded_if_small)
            self.original = self.as_bytes()

    def _replace_external(self, replace: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
        for value in self._initializers():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = replace(value.const_value)
        for node in self.nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, replace(attribute.value))

    def check_destination(self, path: Path) -> None:
        _require_utf8(path)
        if not path.parent.is_dir():
            raise Error(f"cannot write '{path}': there is no folder '{path.parent}'")
        for target in (path, _data_file(path)) if self._is_split else (path,):
            if target.exists() and any(map(target.samefile, self._files)):
                raise Error(f"cannot write '{target}': it is part of the input model; choose another name")
            if self._is_split and target.is_symlink():
                raise Error(
                    f"cannot write '{target}': it is a link, which would part a model from its weights"
                )
            with scratch_beside(target):
                pass  # A place that cannot be written is refused before the work.

    @contextlib.contextmanager
    def staged(self, path: Path) -> Iterator[Path]:
        """Saves the model aside, and moves it to `path` if the block succeeds."""
        with scratch_beside(path) as folder:
            draft = folder / path.name
            if self._is_split:
                ir.external_data.unload_from_model(
                    self.model, folder, _data_file(draft).name, size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES
                )
            draft.write_bytes(self.as_bytes())
            yield draft
            if _data_file(draft).exists():
                # An older graph must never be left pointing into the new weights.
                path.unlink(missing_ok=True)
                move_into_place(_data_file(draft), _data_file(path))
            move_into_place(draft, path)


def _require_utf8(path: Path) -> None:
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise Error(f"ONNX takes only paths in UTF-8; got {bytes(path.absolute())!r}") from None


def _loaded_if_small(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    is_small = tensor.nbytes < _SMALLEST_EXTERNAL_BYTES
    return ir.external_data.convert_tensors_from_external([tensor])[0] if is_small else tensor


def _data_file(path: Path) -> Path:
    return Path(f"{path}.data")
