"""What a call from C++ costs, beside TVM-FFI's."""

import ctypes
import subprocess
from functools import partial

from harness import ROOT, best_times, report

BUILD = ROOT / "build/dev"
CALLS = 100_000
TVM_FORMS = {"tvm_fresh": "fresh DLTensors", "tvm_tensors": "Tensor objects", "tvm_packed": "packed once"}


def main() -> None:
    subprocess.run(["cmake", "--build", BUILD, "--target", "call_loops"], check=True, capture_output=True)
    native = ctypes.CDLL(str(BUILD / "benchmarks/call_loops.so"))
    native.set_up(bytes(BUILD / "benchmarks/call_add_dlop.so"), bytes(BUILD / "benchmarks/call_add_tvm.so"))
    names = ["dlop_bound", "dlop_checked", "function_pointer", *TVM_FORMS]
    loops = [native[name] for name in names]
    for loop in loops:
        loop.restype = ctypes.c_bool
        assert loop(CALLS)
    best = best_times(*(partial(loop, CALLS) for loop in loops), rounds=100, round_seconds=0.005)
    times = {name: time / CALLS for name, time in zip(names, best, strict=True)}

    fastest = min(TVM_FORMS, key=times.__getitem__)
    report("bound call", times["dlop_bound"], f"TVM-FFI, {TVM_FORMS[fastest]}", times[fastest], 0.5)
    report("checked call", times["dlop_checked"], "TVM-FFI, fresh DLTensors", times["tvm_fresh"], 1)
    report("bound call", times["dlop_bound"], "a bare function pointer", times["function_pointer"])
    for name, form in TVM_FORMS.items():
        if name != fastest:
            report("bound call", times["dlop_bound"], f"TVM-FFI, {form}", times[name])


main()
