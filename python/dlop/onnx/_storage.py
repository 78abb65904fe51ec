"""Models as protobufs and as files. Weights are shared or streamed, and never converted."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dlop._errors import Error
from dlop.onnx._refusal import refusal

# Smaller tensors stay in the graph's file, where shape inference looks for them.
_SMALLEST_EXTERNAL_BYTES = 1024
# Protobuf stops at 2 GiB, and the cache's nodes need some room.
_LARGEST_INLINE_BYTES = 2_000_000_000


class EditableModel:
    """A model in onnx_ir, which has no sparse weights: they are inputs until it is serialized."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        try:
            self.model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            raise refusal(f"the model is not valid ONNX: {error.__cause__ or error}") from error
        self._sparse = {sparse.values.name: sparse for sparse in proto.graph.sparse_initializer}
        for value in dict.fromkeys(value for node in self.model.graph for value in node.inputs):
            if value and (sparse := self._sparse.get(value.name)):
                value.dtype, value.shape = ir.DataType(sparse.values.data_type), ir.Shape(sparse.dims)
                self.model.graph.inputs.append(value)

    def serialize(self) -> onnx.ModelProto:
        proto = ir.serde.serialize_model(self.model)
        for value in [value for value in proto.graph.input if value.name in self._sparse]:
            proto.graph.input.remove(value)
            proto.graph.sparse_initializer.append(self._sparse[value.name])
        return proto

    def external_tensors(self) -> list[ir.ExternalTensor]:
        graph = self.model.graph
        stored = [value.const_value for value in graph.initializers.values()]
        stored += [attribute.value for node in graph for attribute in node.attributes.values()]
        return [tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)]


class ModelFile(EditableModel):
    def __init__(self, path: Path) -> None:
        try:
            super().__init__(onnx.load(path, format="protobuf", load_external_data=False))
        except DecodeError as error:
            raise Error(f"'{path}' is not an ONNX model, or is cut short") from error
        ir.external_data.set_base_dir(self.model.graph, path.absolute().parent)
        data_files: set[Path] = set()
        for tensor in self.external_tensors():
            data = Path(tensor.path)
            data_files.add(data)
            try:
                tensor.numpy()  # Maps the file, and so applies onnx_ir's checks of its place and size.
            except (OSError, ValueError) as error:
                raise Error(
                    f"cannot read {tensor.name!r}, a weight of '{path}', from '{data}': {error}"
                ) from error
            tensor.release()
        self._files = [path, *data_files]
        self._is_split = bool(data_files) or path.stat().st_size > _LARGEST_INLINE_BYTES

    def check_destination(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise Error(f"cannot write '{path}': there is no folder '{path.parent}'")
        for target in (path, _data_file(path)) if self._is_split else (path,):
            if target.exists() and not target.is_file():
                raise Error(f"cannot write '{target}': it exists, and is not a file")
            if target.exists() and any(map(target.samefile, self._files)):
                raise Error(f"cannot write '{target}': it is part of the input model; choose another name")

    @contextlib.contextmanager
    def staged(self, path: Path) -> Iterator[Path]:
        """Saves the model aside, and moves it to `path` if the block succeeds."""
        with tempfile.TemporaryDirectory(prefix=".dlop-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            if self._is_split:
                ir.external_data.unload_from_model(
                    self.model, folder, _data_file(draft).name, size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES
                )
            draft.write_bytes(self.serialize().SerializeToString())
            yield draft
            if _data_file(draft).exists():
                # An older graph must never be left pointing into the new weights.
                path.unlink(missing_ok=True)
                _data_file(draft).replace(_data_file(path))
            draft.replace(path)


def _data_file(path: Path) -> Path:
    return Path(f"{path}.data")
