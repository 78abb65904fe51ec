"""The comments of the two C headers are their reference, so each must describe every parameter."""

import re

import pytest
from toolchain import ROOT

COMMENT = r"/\*(?:(?!\*/).)*\*/"
# A callback, an export, or a macro that takes arguments.
FUNCTION = r"(?:\(\*(\w+)\)|\b(dlop_\w+)|#define (\w+))\(([^()]*)\)"


def undocumented(header):
    """Each `function.parameter` that the comment directly above the declaration does not name."""
    code = re.sub(COMMENT, lambda comment: " " * len(comment[0]), header, flags=re.DOTALL)
    above = {each.end(): each[1] for each in re.finditer(rf"(?ms)^ *({COMMENT})\n", header)}
    functions = list(re.finditer(FUNCTION, code))
    assert functions
    missing = []
    for function in functions:
        *names, parameters = function.groups("")
        comment = above.get(header.rfind("\n", 0, function.start()) + 1, "")
        for parameter in re.findall(r"(\w+)(?:,|$)", parameters):
            if parameter != "void" and not re.search(rf"`\*?{parameter}`", comment):
                missing.append(f"{''.join(names)}.{parameter}")
    return missing


@pytest.mark.parametrize("name", ["lib_api.h", "dlop/host.h"])
def test_every_parameter_is_named_in_its_comment(name):
    assert undocumented((ROOT / "include" / name).read_text(encoding="utf-8")) == []


def test_each_kind_of_omission_is_seen():
    header = """
/* Sets `*plan` for the step. */
DLOP_API DlopError* dlop_plan(const DlopStep* step,
                              const DlopPlan** plan);
DLOP_API void dlop_free(DlopPlan* plan);
  int size; /* of `self` */
  DlopStatus (*fail)(DlopRegistrar* self);
/* As dlop_plan(step) does. */
#define DLOP_TWICE(dim) ((dim) * 2)
DLOP_API const char* dlop_version(void);
"""
    assert undocumented(header) == ["dlop_plan.step", "dlop_free.plan", "fail.self", "DLOP_TWICE.dim"]
