"""The modules at which a branch leaves the chain, or joins it."""

from dlop.nn._modules.base import Fusible
from dlop.nn._steps.stage import EXTRA, Stage


class MakeExtraOutput(Fusible):
    """Passes its input on, and returns it as an extra output too. That is the same memory, not a copy."""

    def _stage(self) -> Stage:
        return Stage("make_extra_output", extra_outputs=1, is_view=True)


class Add(Fusible):
    """Adds an extra input to its input, with broadcasting. It does not modify the extra input."""

    def _stage(self) -> Stage:
        return Stage("add", operands=(EXTRA,))


class AddInPlace(Fusible):
    """Adds its input into an extra input, and passes that on, as `extra.add_(x)` does."""

    def _stage(self) -> Stage:
        return Stage("add_in_place", operands=(EXTRA,), is_view=True)
