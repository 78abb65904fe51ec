"""Why an op may be refused. A refusal's message starts with the op's name, and has one of these patterns."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    pattern: str
    text: str  # in the manual


# By the letter that stands for each in the record and in the manual.
CAUSES = {
    "a": Cause("has no backward", "The op has no backward. For a second derivative, its backward has none"),
    "b": Cause("gives .*no gradient", "The backward gives no gradient for an input that needs one"),
    "c": Cause("(forward|reverse)-mode", "Forward mode needs more than a backward"),
    "d": Cause("it writes|it wrote|is written|read-only|be written", "The op writes an input"),
    "e": Cause("is (sparse|csr|row_sparse)|got BCOO", "Only dense tensors can be used here"),
    "f": Cause("depends on the data", "XLA's shapes are static"),
    "g": Cause("is complex", "ONNX Runtime has no complex tensors"),
    "h": Cause("has no output", "ONNX drops a node that has no output"),
    "i": Cause("traced by JAX", "JAX can trace only the functions that `dlop.jax.register` gives"),
    "j": Cause(
        "second derivative.*saved", "The backward takes no gradient of a `saved` output that it reads"
    ),
}


def cause_of(error, op):
    """The letter of the cause, if the error's message names it and the op or one of its backwards."""
    for said in re.findall(rf"\b{op}(?:_backward|_second)?: (.*)", str(error)):
        for letter, cause in CAUSES.items():
            if re.search(cause.pattern, said):
                return letter
    return None
