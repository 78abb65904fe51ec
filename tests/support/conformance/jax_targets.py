"""JAX's transforms, over registered functions and over direct calls."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler
from jax.experimental import sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dlop
from conformance import programs
from conformance.features import Feature, array
from conformance.programs import DYNAMIC, Program, Target, Transform, substituted

# It must be set before JAX starts, and to what other tests set.
jax.config.update("jax_num_cpu_devices", 4)


def select(keep, *arrays):
    """With zeros after the elements that are kept, and then their count."""
    (index,) = jnp.nonzero(keep, size=keep.shape[0], fill_value=keep.shape[0])
    return *(x.at[..., index].get(mode="fill", fill_value=0) for x in arrays), keep.sum()


xp = SimpleNamespace(
    **{name: getattr(jnp, name) for name in programs.COMMON_NAMES},
    astype=jnp.astype,
    changing=jnp.asarray,
    csr=lambda x: sparse.BCSR.fromdense(x, nse=x.shape[0]),
    dense=lambda x: jnp.asarray(x.todense()) if hasattr(x, "todense") else x,
    detach=jax.lax.stop_gradient,
    from_numpy=jax.device_put,
    lookup=lambda w, index: w[index],
    moveaxis=jnp.moveaxis,
    seeded=lambda seed: {"key": jax.random.key(seed)},
    select=select,
    sparse=lambda values, layout: sparse.BCOO.fromdense(values),
    to_numpy=np.asarray,
    uniform=lambda x, key: jax.random.uniform(key, x.shape),
)


def grad(program):
    def loss(*inputs):
        outputs = program.run(*inputs)
        return programs.loss(xp, outputs), outputs

    def run(*inputs):
        grads, outputs = jax.grad(loss, program.differentiated, has_aux=True)(*inputs)
        return (*outputs, *grads)

    return program.but(run)


def jvp(program):
    places = program.differentiated

    def run(*inputs):
        moving = [inputs[at] for at in places]
        outputs, tangents = jax.jvp(
            lambda *moved: program.run(*substituted(inputs, places, moved)),
            moving,
            [jax.lax.stop_gradient(x) + 0.5 for x in moving],
        )
        return (*outputs, *(each for each in tangents if each.dtype != jax.dtypes.float0))

    return program.but(run)


def vmap(program):
    """Maps every input, and then only the first."""

    def run(first, *others):
        outputs = jax.vmap(program.run, -1)(first, *others)
        if not others:
            return outputs
        axes = (-1, *[None] * len(others))
        return (*outputs, *jax.vmap(program.run, axes)(first, *(x[..., 0] for x in others)))

    return Program(run, program.mapped_inputs())


def scan(program):
    """Steps through the first input. The others do not change, and a loss is carried."""

    def run(first, *others):
        def step(carried, x):
            outputs = program.run(x, *others)
            return carried / 2 + programs.loss(xp, outputs) / 16, outputs

        carried, outputs = jax.lax.scan(step, np.float32(0), jnp.moveaxis(first, -1, 0))
        return (*outputs, carried)

    return Program(run, [program.mapped_inputs()[0], *program.inputs[1:]])


def mean(values):
    return (
        sum(values) / len(values)
        if jnp.issubdtype(values[0].dtype, jnp.inexact)
        else sum(values) // len(values)
    )


def sharding(program):
    """The mean of a run for each named dimension, which is split over two devices wherever it stands."""
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("devices",))
    names = sorted({dim for each in program.inputs for dim in each.dims if isinstance(dim, str)}) or [None]

    def split(x, dims, name):
        spec = PartitionSpec(*("devices" if dim == name else None for dim in dims))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    def run(*inputs):
        runs = [
            program.run(*(split(x, each.dims, name) for x, each in zip(inputs, program.inputs, strict=True)))
            for name in names
        ]
        return tuple(map(mean, zip(*runs, strict=True)))

    return program.but(jax.jit(run))


def export(program):
    names = {dim for each in program.inputs for dim in each.dims if dim in DYNAMIC}
    scope = jax.export.SymbolicScope([f"{name} >= 4" for name in sorted(names)])
    types = [
        jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(
                ",".join(dim if dim in DYNAMIC else str(programs.SIZES.get(dim, dim)) for dim in each.dims),
                scope=scope,
            ),
            each.dtype,
        )
        for each in program.inputs
    ]
    allowed = [jax.export.DisabledSafetyCheck.custom_call("dlop")]
    return program.but(jax.export.export(jax.jit(program.run), disabled_checks=allowed)(*types).call)


TRANSFORMS = {
    "jit": Transform(lambda program: program.but(jax.jit(program.run)), changes_values=False),
    "grad": Transform(grad),
    "jvp": Transform(jvp),
    "vmap": Transform(vmap),
    "scan": Transform(scan),
    "checkpoint": Transform(lambda program: program.but(jax.checkpoint(program.run)), changes_values=False),
    "sharding": Transform(sharding, changes_values=False),
    "export": Transform(export, changes_values=False),
}


def direct(lib, name):
    """Its `key` is dlop's own, or else the generator's next. Sizes that depend on the data are exact."""
    is_exact = any(param["data_dependent"] for param in programs.form_of(lib[name])["outputs"])

    def call(*inputs, key=None, **attributes):
        made = lib[name](*inputs, **attributes, **({"key": key} if isinstance(key, dlop.random.Key) else {}))
        if not is_exact:
            return made
        count = made[0].shape[-1]
        gap = (0, inputs[0].shape[-1] - count)
        return *(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [gap]) for x in made), jnp.int32(count)

    return call


QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@contextlib.contextmanager
def compiling_quickly():
    """This turns down only the making of machine code. XLA still rewrites, fuses and partitions."""
    usual = compiler.get_compile_options

    def options(*arguments, **named):
        made = usual(*arguments, **named)
        made.env_option_overrides = [*made.env_option_overrides, *QUICKLY.items()]
        return made

    with mock.patch.object(compiler, "get_compile_options", options):
        yield


def at_once(run):
    """One compilation is quicker than one for each step."""

    def attempt(*inputs):
        try:
            return jax.jit(run)(*inputs)
        except jax.errors.ConcretizationTypeError:
            return run(*inputs)

    return attempt


# XLA cannot place an effect that was exported for one device, and JAX refuses to export its own.
PRINTING = Feature("printing", "", "", [array("B")], lambda xp, x: (jax.debug.callback(id, x), x))
FUNCTIONS = Target(
    "jax",
    xp,
    lambda lib, name: getattr(dlop.jax.register(lib), name),
    TRANSFORMS,
    programs.pairs(TRANSFORMS),
    peers={"no_output": PRINTING},
    quick_shares=(0.6, 0.01),
    context=compiling_quickly,
    speed_up=at_once,
    wait=jax.effects_barrier,
)
TARGETS = [FUNCTIONS, replace(FUNCTIONS, name="jax_direct", op=direct, chains=programs.singles(TRANSFORMS))]
