"""Whether an op's result is as near to a region's exact one as the region's own rounding leaves it."""

import math
from typing import NamedTuple

import numpy as np

from dlop._substitute.adapter import Array
from dlop._substitute.trials import FORMATS, TAIL, Trial


class Difference(NamedTuple):
    error: float  # the op's, relative to the largest element
    allowed: float  # likewise
    passes: bool
    leeway: float = 0  # the part of the allowance that all elements share, not relative

    def __str__(self) -> str:
        if math.isinf(self.error):
            return "one has a NaN or an infinity that the other lacks"
        return f"by {self.error:.1e}, where rounding explains {self.allowed:.1e}"


def largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


class Measure:
    """`dtype` is the narrowest that the region computes in, and `length` the most terms in a sum."""

    def __init__(self, dtype: str, length: int) -> None:
        self._format = FORMATS[dtype]
        self.unit = self._format.unit
        # With 16 bits a kernel still computes in f32, so only its last roundings count. In f32 it may also
        # take another order, a polynomial that is a few units off, and a plain loop for a sum.
        self._factor = 2 if self.unit > FORMATS["f32"].unit else 4
        self._arithmetic = (8 + math.sqrt(length) / 2) * min(self.unit, FORMATS["f32"].unit)

    def has_a_floor(self, got: Array, exact: Array, own: Array, trial: Trial) -> bool:
        """Whether one side has died away where the other has not, as with `softmax(x) + 1e-12`.

        Beside the largest element that is less than a rounding, but a logarithm that follows would show it.
        """
        if trial.scale != TAIL or trial.is_exact or exact.dtype != np.float64:
            return False
        is_lost = (got == 0) & (np.abs(exact) > self._format.least)
        # A kernel's exp may stop at the least normal number, which the inputs then multiply.
        is_added = (exact == 0) & (own == 0) & (np.abs(got) > self._format.least * TAIL**2)
        return bool(((is_lost | is_added) & np.isfinite(exact) & np.isfinite(own)).sum() > exact.size / 8)

    def compare(
        self, got: Array, exact: Array, own: Array, trial: Trial, is_gradient: bool, noise: float
    ) -> Difference:
        """`own` is the region's result in its own dtypes, and `noise` an error that rounding can cause."""
        if got.shape != exact.shape:
            return Difference(1, 0, False)
        if exact.dtype != np.float64:
            is_same = bool(((got == exact) | (got == own)).all())
            return Difference(float(not is_same), 0, is_same)
        # Far from 1 the region may overflow, even in f64. It then says nothing of what the result should be.
        if not is_gradient and 1 / 16 <= trial.scale <= 16:
            lost = np.isinf(exact) & np.isinf(own) & (got != own) & ~np.isnan(got)
            if not trial.forgives_nan:
                lost |= np.isnan(exact) & np.isnan(own) & np.isfinite(got)
            if lost.any():
                return Difference(math.inf, 0, False)
        known = (np.abs(exact) < 0.9 * self._format.most) & np.isfinite(own)
        if trial.forgives_nan and own.ndim:
            known &= ~np.isnan(own).any(-1, keepdims=True)
        got, exact, own = got[known], exact[known], own[known]
        if not np.isfinite(got).all():
            return Difference(math.inf, 0, False)

        size, errors = np.abs(exact), np.abs(got - exact)
        top = largest(exact) or largest(got) or 1.0
        typical = top * math.sqrt(np.square(size / top).sum() / max(size.size, 1))
        own_error = largest(own - exact)
        if trial.is_exact:  # rounding may have sent an element of the region's down another branch
            own_error = min(own_error, 16 * self.unit * top)
        leeway = self._factor * max(own_error, noise) + self._arithmetic * typical + self._format.least
        allowed = leeway + (self._arithmetic + self.unit) * size
        if trial.is_exact:  # and the model takes that branch, whatever f64 does
            errors = np.where(np.abs(own - exact) > allowed, np.abs(got - own), errors)
        failing = errors > allowed
        if failing.any():
            worst = np.where(failing, errors, 0).argmax()
            return Difference(errors[worst] / top, allowed[worst] / top, False)
        return Difference(largest(errors) / top, leeway / top, True, leeway)
