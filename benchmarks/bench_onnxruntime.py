"""A node in ONNX Runtime, beside the same op written directly for its C API, and among built-in nodes."""

import subprocess
from collections.abc import Callable

import numpy as np
import onnxruntime
from harness import ROOT, best_times, report
from onnx import TensorProto, helper, numpy_helper

import dlop

BUILD = ROOT / "build/dev"
SHORT, LONG = 100, 1100


def chain(
    options: onnxruntime.SessionOptions, ops: list[tuple[str, str]], x: np.ndarray, **weights: np.ndarray
) -> Callable[[], object]:
    """Each op, a domain and a type, takes the last one's output and the weights. The chain gives abs(x)."""
    nodes = [
        helper.make_node(op, [f"x{i}", *weights], [f"x{i + 1}"], domain=domain)
        for i, (domain, op) in enumerate(ops)
    ]
    first, last = (
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, x.shape)] for i in (0, len(ops))
    )
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    imports = [helper.make_opsetid(domain, 1 if domain else 20) for domain in {"", *dict(ops)}]
    graph = helper.make_graph(nodes, "chain", first, last, constants)
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x0": x}
    assert np.array_equal(session.run(None, feed)[0], abs(x))
    return lambda: session.run(None, feed)


def alternate(size: int) -> None:
    """What dlop's threads and the session's lose to each other."""
    options = onnxruntime.SessionOptions()
    dlop.onnxruntime.register(dlop.library.load(BUILD / "examples/gemm_relu.so"), options)
    x, ours, theirs = np.eye(size, dtype=np.float32), ("gemm_relu", "gemm_relu"), ("", "MatMul")
    # One session at a time, since each has threads of its own.
    mixed, *apart = (
        best_times(chain(options, ops * 10, x, w=x))[0] for ops in ([ours, theirs], [ours], [theirs])
    )
    report(f"gemm_relu and MatMul in turn, {size} x {size}", mixed, "the two kinds apart", sum(apart), 1.1)


def main() -> None:
    targets = ["onnxruntime_square", "basics", "gemm_relu"]
    subprocess.run(["cmake", "--build", BUILD, "--target", *targets], check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    dlop.onnxruntime.register(dlop.library.load(BUILD / "examples/basics.so"), options)
    options.register_custom_ops_library(str(BUILD / "benchmarks/onnxruntime_square.so"))

    # The difference between two lengths leaves out what it costs to start a run.
    x = np.array([-1], np.float32)
    sides = [
        chain(options, [(domain, "square")] * count, x)
        for domain in ("basics", "direct")
        for count in (SHORT, LONG)
    ]
    times = best_times(*sides, rounds=60)
    each, peer = ((long - short) / (LONG - SHORT) for short, long in (times[:2], times[2:]))
    report("square on 1 element, per node", each, "custom op in the C API", peer, 1.2)
    for size in 128, 384:
        alternate(size)


main()
