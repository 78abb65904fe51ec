"""Random programs on random shapes: values against NumPy, and gradients against PyTorch."""

import random

import numpy as np
import pytest
from elementwise_tools import by_numpy, by_torch, define, one_plugin
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} / (1.5 + abs({})))", "(-{})", "({}) ** 2", "min({}, {})",
    "max({}, {}, 0.25)", "math.tanh({})", "math.erf({})", "math.sin({})", "math.exp(min({}, 3.0))",
    "math.atan2({}, {})", "math.floor({})", "({} % 1.25)",
]  # fmt: skip
# Each is NaN, or has no finite slope, on the side that is not taken.
GUARDED = [
    "(math.log({0}) if {0} > 0 else {1})",
    "({1} if {0} <= 0 else math.sqrt({0}))",
    "({0} and 1 / {0})",
]


class Programs:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def expression(self, names, depth):
        if depth == 0:
            return self.random.choice(names)
        a, b = self.expression(names, depth - 1), self.expression(names, self.random.randrange(depth))
        kind = self.random.random()
        if kind < 0.15:
            return self.random.choice(GUARDED).format(self.random.choice(names), a)
        if kind < 0.3:
            return f"({a} if {self.condition(names)} else {b})"
        return self.random.choice(FORMS).format(a, b if kind < 0.8 else round(self.random.uniform(-2, 2), 2))

    def condition(self, names):
        a, b = self.random.sample(names, 2)
        forms = [
            "{} < {} + 0.1",
            "-1 < {} <= {} - 0.1",
            "not {} > 0.3 or {} >= 0.7",
            "{} > -0.2 and {} < 0.6",
        ]
        return self.random.choice(forms).format(a, b)

    def block(self, names, depth):
        lines = []
        for _ in range(self.random.randint(1, 2)):
            kind = self.random.random() if depth else 1
            if kind < 0.5:
                heads = [f"if {self.condition(names)}:", f"elif {self.condition(names)}:", "else:"]
                heads = self.random.choice([heads, heads[:1], heads[::2]])
            else:
                heads = ["for _ in range(2):"] if kind < 0.6 else []
            for head in heads:
                body = self.block(names, depth - 1)
                body += [f"return {self.expression(names, 1)}"] if self.random.random() < 0.3 else []
                lines += [head, *(f"    {line}" for line in body)]
            if not heads:
                sign = self.random.choice(["=", "=", "+="])
                target = self.random.choice(names)
                # Autograd cannot follow a tensor that is changed in place.
                lines.append(f"{target} = {f'{target} + ' * (sign == '+=')}{self.expression(names, 2)}")
        return lines

    def function(self, name):
        names = ["a", "b", "c", "t"]
        body = ["t = a * b", *self.block(names, 2), f"return t + {self.expression(names, 2)}"]
        return "\n    ".join([f"@dlop.elementwise\ndef {name}(a, b, c):", *body]) + "\n"


@pytest.fixture(
    scope="module", params=[0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))]
)
def cases(request, tmp_path_factory):
    programs, names = Programs(request.param), [f"random{i}" for i in range(10)]
    module = define(tmp_path_factory.mktemp("random"), "".join(map(programs.function, names)))
    functions = [getattr(module, name) for name in names]
    library = one_plugin(f"random_functions{request.param}", functions)
    return [(library[function.__name__], function.__wrapped__) for function in functions]


def check(op, function, shapes, seed):
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(rng.normal(size=shape[::-1])).T for shape in shapes]
    expected = by_numpy(function, *arrays)
    np.testing.assert_allclose(op(*arrays), expected, rtol=1e-9, atol=1e-11)
    grad = np.asarray(rng.normal(size=expected.shape))
    for ours, theirs in zip(op.vjp(*arrays, grad), by_torch(function, *arrays, grad), strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10, strict=True)


def test_every_function(cases):
    for op, function in cases:
        check(op, function, [(150,)] * 3, seed=0)


@settings(max_examples=40)
@given(data=st.data(), shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=4))
def test_random_shapes(cases, data, shapes):
    check(*data.draw(st.sampled_from(cases)), shapes.input_shapes, seed=data.draw(st.integers(0, 999)))


def test_f32(cases):
    arrays = list(np.random.default_rng(1).normal(size=(3, 300)).astype(np.float32))
    for op, function in cases:
        exact = by_numpy(function, *(array.astype(np.float64) for array in arrays))
        well_conditioned = np.isclose(by_numpy(function, *arrays), exact, rtol=1e-5, atol=1e-6)
        assert well_conditioned.mean() > 0.9
        np.testing.assert_allclose(
            op(*arrays)[well_conditioned], exact[well_conditioned], rtol=2e-4, atol=2e-5
        )
