"""Shapes and values of single nodes, from onnx or, for its own operators, ONNX Runtime."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
import onnxruntime
from onnx.reference import ReferenceEvaluator

from dlop.onnx._refusal import refusing_invalid

Array: TypeAlias = npt.NDArray[Any]
RUNTIME_DOMAIN = "com.microsoft"


class Operand(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int | None, ...]
    data: bytes | None = None


class OperatorError(Exception):
    """The operands do not suit the node."""


def is_plugin(node: ir.Node) -> bool:
    return node.domain not in ("", RUNTIME_DOMAIN)


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Unlike onnx_ir's get_const_tensor, does not rename the tensor, which belongs to the caller's model."""
    node = value.producer()
    if node is not None and node.op_type == "Constant" and "value" in node.attributes:
        return node.attributes["value"].as_tensor()
    with refusing_invalid(f"the tensor {value.name!r}"):
        return ir.convenience.get_const_tensor(value)


def _type(operand: Operand) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(operand.dtype, operand.shape)


def _operand(type_: onnx.TypeProto | None) -> Operand | None:
    if type_ is None or not type_.tensor_type.elem_type:
        return None
    dims = [dim.dim_value if dim.HasField("dim_value") else None for dim in type_.tensor_type.shape.dim]
    shape = tuple(dims) if type_.tensor_type.HasField("shape") else (None,)
    return Operand(ir.DataType(type_.tensor_type.elem_type), shape)


class Operator:
    """An operator with its attributes. The like nodes of all layers share one, and so its answers."""

    def __init__(self, proto: onnx.NodeProto, opsets: dict[str, int]) -> None:
        self._proto = proto
        self._opsets = opsets
        self._imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
        self._inferred: dict[tuple[Operand | None, ...], list[Operand | None]] = {}
        self._reference: ReferenceEvaluator | None = None
        self._kernels: dict[tuple[object, ...], onnxruntime.InferenceSession | None] = {}

    def infer(self, operands: tuple[Operand | None, ...]) -> list[Operand | None]:
        """The outputs, with None for whatever cannot be told."""
        if operands not in self._inferred:
            named = {name: each for name, each in zip(self._proto.input, operands, strict=True) if each}
            infer = self._infer_by_runtime if self._proto.domain else self._infer_by_schema
            self._inferred[operands] = self._guarded(lambda: infer(named))
        return self._inferred[operands]

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        feeds = {name: each for name, each in zip(self._proto.input, arrays, strict=True) if each is not None}
        with np.errstate(all="ignore"):
            return [np.asarray(output) for output in self._guarded(lambda: self._run(feeds))]

    def execute(self, arrays: Sequence[Array | None]) -> list[Array]:
        """As `run`, but by ONNX Runtime's kernel, where it has one for these dtypes."""
        feeds = {name: each for name, each in zip(self._proto.input, arrays, strict=True) if each is not None}
        if (key := tuple((each.dtype, each.ndim) for each in feeds.values())) not in self._kernels:
            types = {
                name: Operand(ir.DataType.from_numpy(a.dtype), (None,) * a.ndim) for name, a in feeds.items()
            }
            try:
                self._kernels[key] = self._session(types)
            except Exception:
                self._kernels[key] = None
        kernel = self._kernels[key]
        return self._guarded(lambda: kernel.run(None, feeds)) if kernel else self.run(arrays)

    @staticmethod
    def _guarded(work: Callable[[], Any]) -> list[Any]:
        # Neither library has a base class for its errors.
        try:
            return list(work())
        except Exception as error:
            raise OperatorError(str(error).strip()) from error

    def _run(self, feeds: dict[str, Array]) -> Any:
        # onnx's own evaluator lacks the older opsets of quantisation, and overflows on a mask's values.
        if self._proto.domain or self._proto.op_type in ("DequantizeLinear", "QuantizeLinear"):
            operands = {name: Operand(ir.DataType.from_numpy(a.dtype), a.shape) for name, a in feeds.items()}
            return self._session(operands).run(None, feeds)
        if self._reference is None:
            self._reference = ReferenceEvaluator(self._graph({}), opsets=self._opsets)
        return self._reference.run(None, feeds)

    def _infer_by_schema(self, operands: dict[str, Operand]) -> list[Operand | None]:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(self._proto.op_type, self._opsets[""]),
            self._proto,
            {name: _type(operand) for name, operand in operands.items()},
            {
                name: onnx.TensorProto(data_type=each.dtype, dims=each.shape, raw_data=each.data)  # type: ignore[arg-type]
                for name, each in operands.items()
                if each.data is not None
            },
            opset_imports=self._imports,
        )
        return [_operand(types.get(name)) for name in self._proto.output]

    def _infer_by_runtime(self, operands: dict[str, Operand]) -> list[Operand | None]:
        return [
            Operand(
                ir.DataType[output.type.removeprefix("tensor(").removesuffix(")").upper()],
                tuple(dim if isinstance(dim, int) else None for dim in output.shape or [None]),
            )
            for output in self._session(operands).get_outputs()
        ]

    def _graph(self, operands: dict[str, Operand]) -> onnx.GraphProto:
        inputs = [
            onnx.ValueInfoProto(name=name, type=_type(operands[name]) if operands else None)
            for name in filter(None, self._proto.input)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._proto.output]
        return onnx.helper.make_graph([self._proto], "node", inputs, outputs)

    def _session(self, operands: dict[str, Operand]) -> onnxruntime.InferenceSession:
        model = onnx.helper.make_model(self._graph(operands), opset_imports=self._imports, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class Operators:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = {domain: opsets[domain] for domain in ("", RUNTIME_DOMAIN) if domain in opsets}
        self._known: dict[bytes, Operator] = {}

    def of(self, node: ir.Node) -> Operator:
        proto = onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            input=["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)],
            output=[f"y{i}" for i in range(len(node.outputs))],
            attribute=[ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values()],
        )
        key = proto.SerializeToString()
        if key not in self._known:
            self._known[key] = Operator(proto, self._opsets)
        return self._known[key]
