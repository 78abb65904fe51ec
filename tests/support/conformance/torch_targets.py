"""PyTorch's transforms, over registered operators and over direct calls."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint as checkpointed

import dlop
from conformance import programs
from conformance.features import Feature, array
from conformance.programs import DYNAMIC, SIZES, TRACED_SIZES, Program, Target, Transform, substituted


def dense(x):
    # to_dense() would hide it from the transforms that refuse PyTorch's CSR ops.
    if x.layout == torch.sparse_csr:
        return torch.zeros(x.shape) + x
    return x if x.layout == torch.strided else x.to_dense()


def sparse(values, layout):
    return torch.tensor(values).to_sparse_csr() if layout == "csr" else torch.tensor(values).to_sparse(1)


def to_numpy(x):
    x = dense(x.detach()).resolve_conj()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()


xp = SimpleNamespace(
    **{name: getattr(torch, name) for name in programs.COMMON_NAMES},
    astype=lambda x, dtype: x.to(dtype),
    changing=lambda number: number,
    csr=lambda x: x.to_sparse_csr(),
    dense=dense,
    detach=lambda x: x.detach(),
    from_numpy=torch.tensor,
    moveaxis=torch.movedim,  # vmap has no rule for its alias
    lookup=lambda w, index: torch.nn.functional.embedding(index, w, sparse=True),
    seeded=lambda seed: {},
    select=lambda keep, *arrays: tuple(x[..., keep] for x in arrays),
    sparse=sparse,
    to_numpy=to_numpy,
    uniform=lambda x, key: torch.rand_like(x),
)


def backward(program):
    def run(*inputs):
        nested = any(x.requires_grad for x in inputs)
        wanted = [inputs[at] for at in program.differentiated]
        wanted = [x if x.requires_grad else x.detach().requires_grad_() for x in wanted]
        outputs = program.run(*substituted(inputs, program.differentiated, wanted))
        grads = torch.autograd.grad(programs.loss(xp, outputs), wanted, create_graph=nested)
        return (*outputs, *map(dense, grads))

    return program.but(run)


def grad(program):
    def loss(*inputs):
        outputs = program.run(*inputs)
        return programs.loss(xp, outputs), outputs

    argnums = program.differentiated

    def run(*inputs):
        grads, outputs = torch.func.grad(loss, argnums, has_aux=True)(*inputs)
        return (*outputs, *map(dense, grads))

    return program.but(run)


def jvp(program):
    places = program.differentiated

    def run(*inputs):
        moving = tuple(inputs[at] for at in places)
        outputs, tangents = torch.func.jvp(
            # The transform forbids a write to a tensor from outside.
            lambda *moved: program.run(*substituted([x.clone() for x in inputs], places, moved)),
            moving,
            tuple(x.detach() + 0.5 for x in moving),
        )
        return (*outputs, *tangents)

    return program.but(run)


def vmap(program):
    """Maps every input, and then only the first."""

    def run(first, *others):
        outputs = torch.vmap(program.run, -1, randomness="different")(first, *others)
        if not others:
            return outputs
        dims = (-1, *[None] * len(others))
        others = [x[..., 0] for x in others]
        return (*outputs, *torch.vmap(program.run, dims, randomness="different")(first + 0, *others))

    return Program(run, program.mapped_inputs())


def autocast(program):
    def run(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return program.run(*inputs)

    return program.but(run)


def checkpoint(program):
    return program.but(lambda *inputs: checkpointed(program.run, *inputs, use_reentrant=False))


def functionalize(program):
    return program.but(torch.func.functionalize(program.run))


def compiling(backend):
    def apply(program):
        return program.but(torch.compile(program.run, backend=backend, fullgraph=True, dynamic=True))

    return Transform(apply, changes_values=False)


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.training = run, False

    def forward(self, *inputs):
        return self.run(*inputs)


def tracing(program):
    """An exporter's arguments."""
    shapes = tuple(
        {at: torch.export.Dim.AUTO for at, dim in enumerate(each.dims) if dim in DYNAMIC}
        for each in program.inputs
    )
    examples = tuple(map(torch.tensor, program.values(TRACED_SIZES)))
    return {"args": examples, "dynamic_shapes": (shapes,)}


def export(program):
    return program.but(torch.export.export(Model(program.run), **tracing(program)).module())


TRANSFORMS = {
    "backward": Transform(backward),
    "grad": Transform(grad),
    "jvp": Transform(jvp),
    "vmap": Transform(vmap, keeps_order=False),
    "autocast": Transform(autocast),
    "checkpoint": Transform(checkpoint),  # it repeats writes
    "functionalize": Transform(functionalize, changes_values=False),
    "compile": compiling("aot_eager"),
    "export": Transform(export, changes_values=False),
}


def registered(lib, name):
    return programs.returning_written(getattr(dlop.torch.register(lib), name), programs.form_of(lib[name]))


def direct(lib, name):
    op = lib[name]
    has_outputs = bool(programs.form_of(op)["outputs"])

    def call(*inputs, **attributes):
        if (
            not programs.leaves(inputs) and has_outputs
        ):  # then nothing says that the result should be a tensor
            return torch.as_tensor(op(*inputs, **attributes))
        if isinstance(inputs[0], torch.Tensor) and inputs[0].is_sparse:
            return op(dlop.RowSparse.from_torch(inputs[0]), *inputs[1:], **attributes)
        return op(*inputs, **attributes)

    return programs.returning_written(call, programs.form_of(op))


@contextlib.contextmanager
def afresh():
    """One graph must serve both sizes."""
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        with torch._dynamo.config.patch(error_on_recompile=True), torch.enable_grad():
            yield
    except Exception:
        # A tracer that fails inside a transform of torch.func leaves it active for all later cells.
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
        torch._C._autograd._saved_tensors_hooks_enable()
        torch._C._functorch.set_inplace_requires_grad_allowed(False)
        torch._functorch.eager_transforms.JVP_NESTING = 0
        while forward_ad._current_level >= 0:
            forward_ad.exit_dual_level()
        with contextlib.suppress(RuntimeError):  # a graph enters a level without counting it
            torch._C._exit_dual_level(level=0)
        raise


# Its backward reads tensors that its caller never sees, as a key, a copy of state and a `saved` output are.
HIDING = Feature("hiding", "", "", [array("B", 3)], lambda xp, x: torch.nn.functional.layer_norm(x, [3]))
OPERATORS = Target(
    "torch",
    xp,
    registered,
    TRANSFORMS,
    programs.pairs(TRANSFORMS),
    sizes=(TRACED_SIZES, SIZES),
    context=afresh,
    constant=dlop.torch.freeze,
    strides=torch.Tensor.stride,
    peers=dict.fromkeys(["keyed", "random", "state", "saved", "early"], HIDING),
)
TARGETS = [
    OPERATORS,
    # A traced direct call is a call of the operator, so only transforms that do not trace are paired.
    replace(
        OPERATORS,
        name="torch_direct",
        op=direct,
        chains=[
            chain for chain in OPERATORS.chains if len(chain) < 2 or not {"compile", "export"} & {*chain}
        ],
        constant=dlop.Constant,
        quick_shares=(0.4, 0.02),
    ),
    replace(
        OPERATORS,
        name="inductor",
        transforms=TRANSFORMS | {"compile": compiling("inductor")},
        chains=[("compile",)],
        quick_shares=(0, 0),
    ),
]
