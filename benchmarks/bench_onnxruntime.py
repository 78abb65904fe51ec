"""A node in ONNX Runtime, beside the same op written directly for its C API."""

import subprocess
from collections.abc import Callable

import numpy as np
import onnxruntime
from harness import ROOT, best_times, report
from onnx import TensorProto, helper

import dlop

BUILD = ROOT / "build/dev"
SHORT, LONG = 100, 1100


def chain(options: onnxruntime.SessionOptions, domain: str, count: int) -> Callable[[], object]:
    nodes = [helper.make_node("square", [f"x{i}"], [f"x{i + 1}"], domain=domain) for i in range(count)]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1])] for i in (0, count)]
    imports = [helper.make_opsetid("", 20), helper.make_opsetid(domain, 1)]
    model = helper.make_model(helper.make_graph(nodes, "chain", *ends), opset_imports=imports, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x0": np.array([-1], np.float32)}
    assert session.run(None, feed)[0].tolist() == [1]
    return lambda: session.run(None, feed)


def main() -> None:
    targets = ["onnxruntime_square", "basics"]
    subprocess.run(["cmake", "--build", BUILD, "--target", *targets], check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    dlop.onnxruntime.register(dlop.library.load(BUILD / "examples/basics.so"), options)
    options.register_custom_ops_library(str(BUILD / "benchmarks/onnxruntime_square.so"))

    # The difference between two lengths leaves out what it costs to start a run.
    sides = [chain(options, domain, count) for domain in ("basics", "direct") for count in (SHORT, LONG)]
    times = best_times(*sides, rounds=60)
    each, peer = ((long - short) / (LONG - SHORT) for short, long in (times[:2], times[2:]))
    report("square on 1 element, per node", each, "custom op in the C API", peer, 1.2)


main()
