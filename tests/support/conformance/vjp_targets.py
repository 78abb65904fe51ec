"""`op.vjp` and `op.jvp` on NumPy arrays. NumPy has no derivatives, so PyTorch gives the reference's."""

import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.autograd import forward_ad

from conformance import numpy_targets, programs, torch_targets
from conformance.features import KEY
from conformance.programs import Target, Transform

_derivatives = []  # of every call that the model has made
_held = weakref.WeakValueDictionary()  # the arrays that get no tangent, by id


def detach(x):
    own = np.array(x)
    return _held.setdefault(id(own), own)


xp = SimpleNamespace(**vars(numpy_targets.xp) | {"detach": detach, "seeded": lambda seed: {"key": KEY}})


def logged(program):
    def run(*inputs):
        _derivatives.clear()
        program.run(*(x if at in program.differentiated else detach(x) for at, x in enumerate(inputs)))
        return tuple(_derivatives)

    return program.but(run)


def each_array(function, value):
    if isinstance(value, tuple | list):
        return type(value)(each_array(function, item) for item in value)
    return None if value is None else function(value)


def copied(inputs):
    return each_array(lambda x: x.copy() if isinstance(x, np.ndarray) else x, inputs)


def tangent(x):
    moves = isinstance(x, np.ndarray) and x.dtype.kind in "fc" and id(x) not in _held
    return x + 0.5 if moves else None


def followed(lib, op, kind, results):
    """The outputs among the results, and the written inputs that its "backward" or "tangent" op follows."""
    form = programs.form_of(lib[op])
    derivative = programs.form_of(lib[form[kind] or op])
    names = [param["name"] for param in derivative["inputs"] + derivative["outputs"]]
    count = sum(not param["saved"] for param in form["outputs"])
    count += sum(name.startswith(("grad_new_", "tangent_new_")) for name in names)
    return (results if isinstance(results, tuple) else (results,))[:count]


def running(kind, derive):
    def op(lib, name):
        form = programs.form_of(lib[name])

        def call(*inputs, **attributes):
            results = numpy_targets.direct(lib, name)(*copied(inputs), **attributes)
            own = results[1:] if not form["outputs"] and results else results
            absent = [None] * (len(form["inputs"]) - len(inputs))
            found = derive(lib[name], (*inputs, *absent), followed(lib, name, kind, own), attributes)
            _derivatives.extend(map(numpy_targets.dense, programs.leaves(found)))
            return results

        return call

    return op


def vjp(op, inputs, results, attributes):
    return op.vjp(*inputs, *each_array(lambda y: numpy_targets.dense(y) + 1, results), **attributes)


def jvp(op, inputs, results, attributes):
    return op.jvp(*inputs, *each_array(tangent, inputs), **attributes)


def tensor(x):
    return torch.tensor(numpy_targets.dense(x))


def expecting(kind, derive):
    def reference(xp, lib, feature):
        def call(*inputs, **attributes):
            named = {name: torch.float16 if each is np.float16 else each for name, each in attributes.items()}

            def function(*tensors):
                results = feature.reference(torch_targets.xp, *each_array(torch.clone, tensors), **named)
                outputs = programs.leaves(followed(lib, feature.op, kind, results))
                return [y for y in outputs if y.is_floating_point() or y.is_complex()]

            found = derive(function, inputs, programs.form_of(lib[feature.op]))
            _derivatives.extend(map(torch_targets.to_numpy, found))
            return feature.reference(xp, *copied(inputs), **attributes)

        return call

    return reference


def torch_vjp(function, inputs, form):
    tensors = each_array(tensor, inputs)
    wanted = programs.leaves([x for at, x in enumerate(tensors) if at in form["backward_outputs"]])
    for x in wanted:
        x.requires_grad_()
    outputs = function(*tensors)
    return torch.autograd.grad(outputs, wanted, [y.detach() + 1 for y in outputs]) if wanted else []


def torch_jvp(function, inputs, form):
    def dual(x):
        return tensor(x) if tangent(x) is None else forward_ad.make_dual(tensor(x), tensor(tangent(x)))

    with forward_ad.dual_level():
        pairs = map(forward_ad.unpack_dual, function(*each_array(dual, inputs)))
        return [torch.zeros_like(y) if moved is None else moved for y, moved in pairs]


TARGETS = [
    Target(
        f"numpy_{name}",
        xp,
        running(kind, ours),
        {name: Transform(logged)},
        [(name,)],
        expecting(kind, theirs),
    )
    for name, kind, ours, theirs in [("vjp", "backward", vjp, torch_vjp), ("jvp", "tangent", jvp, torch_jvp)]
]
