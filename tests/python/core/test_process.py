"""What only a fresh process can show: imports, forks and exits."""

import subprocess
import sys
import textwrap

import pytest


def run(code, *libraries):
    prelude = "import os, sys\ndef load(i): return dlop.library.load(sys.argv[i + 1])\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *(lib.__file__ for lib in libraries)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_importing_and_calling_import_no_framework(basics):
    modules = run("import dlop, numpy; load(0).square(numpy.ones(1)); print(*sys.modules)", basics)
    assert not {"torch", "jax", "scipy", "onnx", "ml_dtypes"} & set(modules)


def test_exit_with_globals_and_a_daemon_in_a_call(bindings):
    code = """
        import dlop, gc, threading, numpy as np
        lib = load(0)
        pack, reshape, handshake = lib.pack, lib.reshape, lib.handshake
        w = dlop.Constant(np.ones(2, "f"))
        pack(w)
        y = reshape(np.arange(2), [2])
        del lib
        gc.collect()
        def spin():
            while True:
                try: handshake(np.zeros(2, "u1"), 1)
                except dlop.Error: pass
        threading.Thread(target=spin, daemon=True).start()
        print(*y, *reshape(y, [2]))
    """
    assert run(code, bindings) == ["0", "1", "0", "1"]


def test_only_a_seeded_generator_is_inherited():
    code = """
        import dlop
        def show():
            if os.fork() == 0:
                print(dlop.random.get_state().seed, flush=True)
                os._exit(0)
            os.wait()
        print(dlop.random.get_state().seed, flush=True)
        show(); show(); dlop.seed(7); show()
    """
    first, second = run(code), run(code)
    assert len({*first, *second[:3], "0", "7"}) == 9
    assert first[3] == second[3]


@pytest.mark.parametrize(
    "imports",
    ["dlop", *(pytest.param(order, marks=pytest.mark.full) for order in ("torch, dlop", "dlop, torch"))],
)
def test_a_parallel_op_runs_in_a_forked_child(plugin, imports):
    code = f"""
        import {imports}, signal, numpy as np
        dlop.set_num_threads(2)
        op, a = load(0).gemm_relu, np.ones((512, 512), "f")
        print(op(a, a).min(), flush=True)
        if os.fork() == 0:
            signal.alarm(60)
            print(op(a, a).min(), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run(code, plugin("gemm_relu")) == ["512.0", "512.0", "0"]
