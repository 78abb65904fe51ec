"""Calls through torch.ops, with no transform."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dlop

SOURCE = """
#include <lib_api.h>
static DlopStatus compute(const DlopCall* call) {{
  *(float*)call->outputs[0]->dl.data = {factor} * *(float*)call->inputs[0]->dl.data;
  return DLOP_OK;
}}
DlopStatus dlop_plugin_entry(DlopRegistrar* to) {{
  DlopKernel kernel = {{sizeof kernel, kDLCPU, compute}};
  DlopOpDef op = {{sizeof op, "relu(x: f32[]{attribute}) -> (y: f32[])", 0, &kernel, 1}};
  to->define_library(to, &(DlopLibraryDef){{sizeof(DlopLibraryDef), 1, "{library}"}});
  return to->define_op(to, &op);
}}
"""


def test_nothing_is_imported_before_it_is_needed(basics):
    code = f"""
import sys, dlop
assert "torch" not in sys.modules
square = dlop.torch.register(dlop.library.load({basics.__file__!r})).square
square(sys.modules["torch"].ones((), requires_grad=True)).backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_register_gives_the_namespace(basics):
    assert dlop.torch.register(basics) is dlop.torch.register(basics) is torch.ops.basics
    assert str(torch.ops.basics.add.default._schema) == "basics::add(Tensor a, Tensor b) -> Tensor"
    with pytest.raises(dlop.ArgumentError, match=r"'lib' must come from dlop\.library.* got str"):
        dlop.torch.register("basics.so")


def test_a_recompile_replaces_the_namespace_and_leaves_held_operators(tmp_path):
    def build(factor, attribute=""):
        source = tmp_path / "edited.c"
        source.write_text(SOURCE.format(library="edited", factor=factor, attribute=attribute))
        return dlop.library.compile(source)

    x = torch.tensor(1.0)
    old = build("2")
    held = dlop.torch.register(old).relu
    model = torch.compile(lambda x: torch.ops.edited.relu(x), backend="aot_eager", fullgraph=True)
    assert model(x) == 2
    new = build("call->attrs[0].as.i", ", k: int = 3")
    assert dlop.torch.register(new) is torch.ops.edited
    assert (held(x), torch.ops.edited.relu(x), torch.ops.edited.relu(x, k=4), model(x)) == (2, 3, 4, 3)
    assert torch.compile(lambda x: (old.relu(x), new.relu(x)), backend="aot_eager", fullgraph=True)(x) == (
        2,
        3,
    )
    assert dlop.torch.register(old).relu(x) == torch.ops.edited.relu(x) == 2


def test_a_library_cannot_take_over_pytorchs_operators(tmp_path):
    (tmp_path / "aten.c").write_text(SOURCE.format(library="aten", factor=2, attribute=""))
    lib = dlop.library.compile(tmp_path / "aten.c")
    with pytest.raises(dlop.Error, match="cannot register the library 'aten'"):
        dlop.torch.register(lib)
    x = torch.tensor(-1.0, requires_grad=True)
    assert (torch.ops.aten.relu(x), lib.relu(x)) == (0, -2)


def test_any_layout(ops):
    square = ops("basics").square
    assert square(torch.arange(1.0, 7).view(2, 3).T).tolist() == [[1, 16], [4, 25], [9, 36]]
    assert square(torch.tensor([9.0, 1, 2])[1:]).tolist() == [1, 4]
    assert square(torch.tensor(3.0).expand(2)).tolist() == [9, 9]
    assert square(torch.empty(0, 3)).shape == (0, 3)
    assert ops("bindings").copy(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    assert ops("bindings").copy(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    assert square(torch._efficientzerotensor(2)).tolist() == [0, 0]


def test_every_dtype_passes_without_a_copy(ops):
    for name in dlop._core.dtypes.LONG_NAMES.values():
        x = torch.tensor([0, 1, 3]).to(getattr(torch, name))
        y = ops("bindings").copy(x)
        assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())
        assert ops("bindings").address(x[1:]).item() == x[1:].data_ptr()


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        self.seen = operator
        return operator(*args, **kwargs or {})


def test_attributes_of_every_type(ops):
    attributes = ops("bindings").attributes
    assert attributes(7).tolist() == [7, 0.5, 0, 3, 32, 3, 0, 0, 0]
    given = -(2**40), 1.5, True, "né", torch.float16, [4, 5], [0.25, 1], [True, False, True], ["ab", "c"]
    assert attributes(*given).tolist() == [-(2**40), 1.5, 1, 3, 16, 9, 1.25, 2, 3]
    shift, x = ops("training").shift, torch.ones(1)
    assert (shift(x, by=2), shift(x, x, 2)) == (3, 4)
    with pytest.raises(dlop.ArgumentError, match="shift: 'by' is required"):
        shift(x)


def test_a_mode_sees_the_operator(ops):
    x, cast, reshape = torch.ones(2), ops("training").cast, ops("bindings").reshape
    with Watching() as mode:
        assert cast(x, torch.float64).dtype == torch.float64
        assert mode.seen is cast.default
        assert reshape(x, [2, 1]).shape == (2, 1)


def test_variadic_hidden_and_view_outputs(ops):
    bindings, one, two = ops("bindings"), torch.tensor(1.0), torch.tensor(2.0)
    assert bindings.reverse([one, two]) == [2, 1]
    assert bindings.split(two) == (3, 1)
    assert bindings.reshape(torch.arange(4.0), [2, 2]).tolist() == [[0, 1], [2, 3]]
    assert bindings.reshape(torch.empty(0), [0, 2]).shape == (0, 2)
    assert bindings.name_op(two) == 2  # the namespace has a `name` of its own


def test_data_dependent_shapes(ops):
    assert ops("basics").nonzero(torch.tensor([0.0, 5, 0, 7])).tolist() == [1, 3]
    assert ops("basics").nonzero(torch.zeros(4)).shape == (0,)


def test_a_stateful_op_sees_its_weight_change(ops):
    a, w = torch.randint(-9, 9, (2, 3, 3), dtype=torch.int8)
    for _ in range(2):
        assert_close(ops("intgemm").intgemm(a, w), a.int() @ w.int())
        w.data += 1


def test_errors_are_both_dlops_and_pytorchs(ops):
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    for call, message in (
        (lambda: ops("basics").square(torch.ones(1).int()), "square: 'x' must be f32 or f64; got i32"),
        (lambda: ops("basics").square(freed), "square: 'x' must have memory"),
        (lambda: ops("basics").square(torch.eye(2).to_sparse_csc()), "square: 'x' must be dense, sparse CSR"),
        (lambda: ops("bindings").copy(torch.ones(1).to(torch.float8_e5m2fnuz)), "copy: 'x' has a dtype that"),
        (lambda: ops("bindings").attributes(1, s="a\0b"), "attributes: 's' must not hold a zero"),
        (
            lambda: ops("training").cast(torch.ones(1), torch.float8_e5m2fnuz),
            "cast: 'to' is a dtype that dlop lacks",
        ),
        (lambda: ops("training").fails(torch.tensor(1.0)), "fails: out of luck"),
    ):
        with pytest.raises(dlop.Error, match=message) as raised:
            call()
        assert isinstance(raised.value, RuntimeError)
    with pytest.raises(dlop.OutOfMemoryError, match="fill: could not allocate"):
        ops("bindings").fill(torch.tensor(1.0), 2**50)
    assert ops("basics").square(torch.tensor(3.0)) == 9


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_threads_are_pytorchs(ops, set_threads):
    for count in 1, 3:
        set_threads(count)
        assert len(ops("training").threads(torch.ones(7)).unique()) == count


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_hang(ops, set_threads):
    set_threads(2)
    threads, x = ops("training").threads, torch.ones(4)
    threads(x)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(len(set(threads(x).tolist())))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_workspace_is_pytorchs(ops):
    threads = ops("training").threads
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        threads(torch.ones(1), workspace=1 << 20)
    sizes = [
        event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    assert sizes.count(1 << 20) == sizes.count(-(1 << 20)) == 1
    assert "training::threads" in {event.name for event in profile.events()}


def test_helpers_read_pytorchs_settings(ops):
    settings, a = dlop.torch._runtime._helper_settings, torch.randn(8, 8)
    assert (settings(False), settings(True)) == ((False, False), (True, False))
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    try:
        assert settings(False) == (True, True)
        assert_close(ops("gemm_relu").gemm_relu(a, a), (a @ a).relu(), atol=0.02, rtol=0.02)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert_close(ops("gemm_relu").gemm_relu(a, a), (a @ a).relu())


def test_calls_on_the_cpu_ask_for_no_settings(ops, monkeypatch):
    asked, x = [], torch.ones(1, 1, 1, 1)
    monkeypatch.setattr(torch._C, "_get_fp32_precision_getter", lambda *setting: asked.append(setting))
    for op in ops("basics").add, ops("gemm_relu").gemm_relu, ops("conv_relu").conv_relu:
        op(x, x if op is ops("conv_relu").conv_relu else x[0, 0])
    assert asked == []


def test_the_python_autograd_kernel_alone_serves(basics, monkeypatch):
    monkeypatch.setattr(dlop.torch._runtime, "HAS_NATIVE_AUTOGRAD", False)
    square, x = dlop.torch._registry._register(basics).operators.square, torch.tensor(3.0)
    assert not square.default.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutogradCPU)
    assert (square(x), *torch.autograd.grad(square(x.requires_grad_()), x)) == (9, 6)


def test_many_threads_share_an_operator(ops):
    square = ops("basics").square

    def work(size):
        x = torch.full((size,), 3.0, requires_grad=True)
        return all(torch.autograd.grad(square(x).sum(), x)[0].sum() == 6 * size for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 9)))


def test_pickles_give_the_same_objects(ops, basics):
    namespace = ops("basics")
    for subject in basics, basics.square, namespace, namespace.square, namespace.square.default:
        assert pickle.loads(pickle.dumps(subject)) is subject


def test_importing_dlop_first_leaves_the_choice_of_libstdcxx_to_the_interpreter():
    """Conda's PyTorch needs the one on its Python's RPATH, which the loader skips if there is a RUNPATH."""
    tags = subprocess.check_output(["readelf", "--dynamic", dlop._native.__file__], text=True)
    assert "(RPATH)" in tags
    assert "(RUNPATH)" not in tags
