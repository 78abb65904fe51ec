"""The package's imports point one way, and one file has PyTorch's private names."""

import ast
import graphlib
import re

import pytest
from toolchain import ROOT

PACKAGE = ROOT / "python/dlop"
FILES = {
    ".".join(("dlop", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = [
    {"_core", "_build", "_library", "_bridges", "library", "random"},
    {"_generated", "cuda", "_checking", "testing", "_substitute"},
    {"torch", "jax", "onnxruntime"},
    {"nn", "onnx"},
    {"_frameworks", "_cli", "__main__"},
]
FRAMEWORKS = {"torch", "jax", "onnxruntime", "onnx"}


def imported(name):
    """The dotted names that a module imports anywhere, functions included."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def own_imports(name):
    found = (each if each in FILES else each.rpartition(".")[0] for each in imported(name))
    return {each for each in found if each in FILES and each != "dlop"}


def layer_of(name):
    return next(at for at, layer in enumerate(LAYERS) if name.split(".")[1] in layer)


def test_there_is_no_circle():
    assert set(graphlib.TopologicalSorter({name: own_imports(name) for name in FILES}).static_order()) == set(
        FILES
    )


def test_no_module_imports_from_a_higher_layer():
    upward = [
        (name, other)
        for name in FILES.keys() - {"dlop"}
        for other in own_imports(name)
        if layer_of(other) > layer_of(name)
    ]
    assert upward == []


def test_the_core_imports_no_framework():
    core = [name for name in FILES.keys() - {"dlop"} if layer_of(name) < 2]
    assert [
        (name, each) for name in core for each in imported(name) if each.split(".")[0] in FRAMEWORKS
    ] == []


@pytest.mark.parametrize("name", sorted(name for name in FILES if re.match(r"dlop\.(torch|nn)\b", name)))
def test_only_one_file_names_pytorchs_private_parts(name):
    tree = ast.parse(FILES[name].read_text())
    dotted = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    private = {each for each in (*dotted, *imported(name)) if re.match(r"torch(\.\w+)*\._(?!_)", each)}
    # `torch._check` is documented, and `torch.ops.dlop` is ours.
    assert {each for each in private if not each.startswith(("torch._check", "torch.ops.dlop."))} == set()
