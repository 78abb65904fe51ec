"""List a plugin's ops and their signatures. This loads the plugin, which runs its code."""

import argparse
import json
import math
import textwrap
from typing import Any

from dlop import library

# An op's description has more, for the bridges.
_PUBLIC_FIELDS = frozenset(
    {"name", "path", "abi_needed", "ops"}
    | {"signature", "doc", "inputs", "attributes", "outputs", "devices", "draws", "synchronizes", "backward"}
    | {"type", "format", "dtypes", "optional", "variadic", "mut", "saved", "reuses", "views", "default"}
    | {"tangent", "may_be_empty", "counted", "wanted_for", "required"}
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plugin", metavar="X.so", help="the plugin")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _as_json(value: Any) -> Any:
    """`value` with only the public fields, and with infinities and NaNs as strings, since JSON has none."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if key in _PUBLIC_FIELDS}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def run(args: argparse.Namespace) -> None:
    lib = library.load(args.plugin)
    forms = [form for op in lib for form in op._forms]
    if args.json:
        summary = {"name": lib.__name__, "path": lib.__file__, "abi_needed": lib.__abi_needed__, "ops": forms}
        print(json.dumps(_as_json(summary), indent=2))
        return
    print(f"library {lib.__name__} (needs ABI {lib.__abi_needed__})")
    for form in forms:
        facts = [f"devices: {', '.join(form['devices']) or 'any'}"]
        if form["backward"]:
            facts.append(f"backward: {form['backward']}")
        if form["tangent"]:
            facts.append(f"tangent: {form['tangent']}")
        if form["draws"]:
            facts.append(f"random draws per element: {form['draws']}")
        print(f"\n{form['signature']}")
        print(textwrap.indent(f"{form['doc']}\n{'; '.join(facts)}".strip(), "    "))
