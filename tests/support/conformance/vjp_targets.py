"""`op.vjp` on NumPy arrays. NumPy has no gradients, so the expected ones are PyTorch's, of the reference."""

from types import SimpleNamespace

import numpy as np
import torch

from conformance import numpy_targets, programs, torch_targets
from conformance.features import KEY
from conformance.programs import Target, Transform

xp = SimpleNamespace(**vars(numpy_targets.xp) | {"seeded": lambda seed: {"key": KEY}})
_gradients = []  # of every call that the model has made


def vjp(program):
    def run(*inputs):
        _gradients.clear()
        program.run(*inputs)
        return tuple(_gradients)

    return program.but(run)


def each_array(function, value):
    if isinstance(value, tuple | list):
        return type(value)(each_array(function, item) for item in value)
    return None if value is None else function(value)


def cotangent(y):
    return numpy_targets.dense(y) + 1


def logging_gradients(lib, name):
    op = lib[name]

    def call(*inputs, **attributes):
        outputs = op(*(x.copy() if isinstance(x, np.ndarray) else x for x in inputs), **attributes)
        grads = each_array(cotangent, outputs)
        grads = grads if isinstance(grads, tuple) else () if grads is None else (grads,)
        absent = [None] * (len(programs.form_of(op)["inputs"]) - len(inputs))
        found = op.vjp(*inputs, *absent, *grads, **attributes)
        _gradients.extend(map(numpy_targets.dense, programs.leaves(found)))
        return outputs

    return call


def logging_expected(xp, lib, feature):
    form = programs.form_of(lib[feature.op])

    def tensor(x):
        made = torch.tensor(numpy_targets.dense(x))
        return made.requires_grad_(made.is_floating_point() or made.is_complex())

    def call(*inputs, **attributes):
        tensors = each_array(tensor, inputs)
        wanted = programs.leaves([x for at, x in enumerate(tensors) if at in form["backward_outputs"]])
        named = {name: torch.float16 if value is np.float16 else value for name, value in attributes.items()}
        outputs = feature.reference(torch_targets.xp, *each_array(torch.clone, tensors), **named)
        shown = sum(not param["saved"] for param in form["outputs"])
        outputs = programs.leaves(outputs[:shown] if isinstance(outputs, tuple) else outputs)
        outputs = [y for y in outputs if y.requires_grad]
        found = torch.autograd.grad(outputs, wanted, [y.detach() + 1 for y in outputs])
        _gradients.extend(map(torch_targets.to_numpy, found))
        return feature.reference(
            xp, *(x.copy() if isinstance(x, np.ndarray) else x for x in inputs), **attributes
        )

    return call


TARGETS = [Target("numpy_vjp", xp, logging_gradients, {"vjp": Transform(vjp)}, [("vjp",)], logging_expected)]
