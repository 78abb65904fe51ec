"""Direct calls on NumPy arrays."""

from types import SimpleNamespace

import numpy as np
import scipy.sparse

import dlop
from conformance import programs
from conformance.programs import Target, Transform


def dense(x):
    if isinstance(x, dlop.RowSparse):
        whole = np.zeros(x.shape, x.dtype)
        np.add.at(whole, x.indices, x.values)
        return whole
    return x.toarray() if scipy.sparse.issparse(x) else x


def sparse(values, layout):
    rows = np.flatnonzero(values.any(1))
    return (
        scipy.sparse.csr_array(values)
        if layout == "csr"
        else dlop.RowSparse(rows, values[rows], values.shape)
    )


xp = SimpleNamespace(
    **{name: getattr(np, name) for name in programs.COMMON_NAMES},
    astype=lambda x, dtype: np.asarray(x).astype(dtype),
    changing=lambda number: number,
    csr=scipy.sparse.csr_array,
    dense=dense,
    detach=lambda x: x,
    from_numpy=np.array,
    lookup=lambda w, index: w[index],
    moveaxis=np.moveaxis,
    seeded=lambda seed: {},
    select=lambda keep, *arrays: tuple(x[..., keep] for x in arrays),
    sparse=sparse,
    to_numpy=np.asarray,
    uniform=lambda x, key: np.random.default_rng().random(x.shape, np.float32),
)


def strided(program):
    """Gives the op views that are transposed, reversed and full of gaps."""

    def scattered(x):
        view = np.zeros((*x.shape[::-1], 2), x.dtype).T[0, ::-1]
        view[...] = x
        return view

    return program.but(lambda *inputs: program.run(*map(scattered, inputs)))


def direct(lib, name):
    return programs.returning_written(lib[name], programs.form_of(lib[name]))


TRANSFORMS = {"strided": Transform(strided, keeps_order=False)}
TARGETS = [Target("numpy", xp, direct, TRANSFORMS, programs.singles(TRANSFORMS), strides=lambda x: x.strides)]
