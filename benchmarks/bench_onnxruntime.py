"""A node in ONNX Runtime, beside the same op written directly for its C API, and among built-in nodes."""

import subprocess
from collections.abc import Callable

import numpy as np
import onnxruntime
from harness import ROOT, best_times, report
from onnx import NodeProto, TensorProto, helper, numpy_helper

import dlop

BUILD = ROOT / "build/dev"
SHORT, LONG = 100, 1100


def runner(
    options: onnxruntime.SessionOptions,
    nodes: list[NodeProto],
    x: np.ndarray,
    expected: np.ndarray,
    **weights: np.ndarray,
) -> Callable[[], object]:
    """Runs a chain of nodes, whose input is `x0`."""
    first, last = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)]
        for name in ("x0", *nodes[-1].output)
    )
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    imports = [helper.make_opsetid(name, 1 if name else 20) for name in {"", *(n.domain for n in nodes)}]
    graph = helper.make_graph(nodes, "chain", first, last, constants)
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x0": x}
    assert np.array_equal(session.run(None, feed)[0], expected)
    return lambda: session.run(None, feed)


def axpys(options: onnxruntime.SessionOptions, domain: str, count: int) -> Callable[[], object]:
    """Each node has an attribute of its own, so no two are the same."""
    nodes = [
        helper.make_node("axpy", ["x0", f"x{i}"], [f"x{i + 1}"], domain=domain, alpha=float(i))
        for i in range(count)
    ]
    x = np.ones(1, np.float32)
    return runner(options, nodes, x, x + sum(range(count)))


def products(options: onnxruntime.SessionOptions, ops: list[tuple[str, str]], x: np.ndarray) -> float:
    """The time of a chain of products with the identity matrix `x`. An op is a domain and a type."""
    nodes = [
        helper.make_node(op, [f"x{i}", "w"], [f"x{i + 1}"], domain=domain)
        for i, (domain, op) in enumerate(ops)
    ]
    return best_times(runner(options, nodes, x, x, w=x))[0]


def alternate(size: int) -> None:
    """What dlop's threads and the session's lose to each other."""
    options = onnxruntime.SessionOptions()
    dlop.onnxruntime.register(dlop.library.load(BUILD / "examples/gemm_relu.so"), options)
    x, ours, theirs = np.eye(size, dtype=np.float32), ("gemm_relu", "gemm_relu"), ("", "MatMul")
    # One session at a time, since each has threads of its own.
    mixed, *apart = (products(options, ops * 10, x) for ops in ([ours, theirs], [ours], [theirs]))
    report(f"gemm_relu and MatMul in turn, {size} x {size}", mixed, "the two kinds apart", sum(apart), 1.1)


def main() -> None:
    targets = ["onnxruntime_axpy", "axpy", "gemm_relu"]
    subprocess.run(["cmake", "--build", BUILD, "--target", *targets], check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    dlop.onnxruntime.register(dlop.library.load(BUILD / "examples/axpy.so"), options)
    options.register_custom_ops_library(str(BUILD / "benchmarks/onnxruntime_axpy.so"))

    # The difference between two lengths leaves out what it costs to start a run.
    sides = [axpys(options, domain, count) for domain in ("axpy", "direct") for count in (SHORT, LONG)]
    times = best_times(*sides, rounds=60)
    each, peer = ((long - short) / (LONG - SHORT) for short, long in (times[:2], times[2:]))
    report("axpy on 1 element, per node", each, "custom op in the C API", peer, 1.2)
    for size in 128, 384:
        alternate(size)


main()
