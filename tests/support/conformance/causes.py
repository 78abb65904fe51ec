"""Why an op may be refused. A refusal's message starts with the op's name, and has one of these patterns."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    pattern: str
    text: str  # in the manual


# By the letter that stands for each in the record and in the manual.
CAUSES = {
    "a": Cause("has no backward", "The op has no backward"),
    "b": Cause(
        "(gives|takes) .*no (gradient|tangent)(?! op| of the saved)",
        "The op's backward or tangent op leaves out a tensor that needs one",
    ),
    "c": Cause("has no tangent op", "The op has no tangent op"),
    "d": Cause(
        "it writes|it wrote|is written|read-only|be written",
        "The op writes an input, and either the write has no gradient, or the transform or array forbids it",
    ),
    "e": Cause("is (sparse|csr|row_sparse)|got BCOO", "Only dense tensors can be used here"),
    "f": Cause(
        "second derivative.*saved", "The backward takes no gradient of a `saved` output that it reads"
    ),
    "g": Cause("is complex", "ONNX Runtime has no complex tensors"),
    "h": Cause("has no output", "ONNX drops a node that has no output"),
    "i": Cause("traced by JAX", "JAX can trace only the functions that `dlop.jax.register` gives"),
}


def cause_of(error, op):
    """The letter of the cause, if the error's message names it and the op or one of its derivatives."""
    for said in re.findall(rf"\b{op}(?:_backward|_tangent)*: (.*)", str(error)):
        for letter, cause in CAUSES.items():
            if re.search(cause.pattern, said):
                return letter
    return None
