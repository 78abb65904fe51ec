"""Writes terms as the C++ that an author would give to dlop/elementwise.hpp."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Sequence

from dlop._generated._terms import Binding, Scalar, Term, Unsupported

MAX_OPERATIONS = 1000
_LONGEST_TEXT = 80  # a longer part of an expression gets a variable


def _literal(number: float) -> str:
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "__builtin_inf()" if number > 0 else "-__builtin_inf()"
    return str(int(number)) if isinstance(number, int) and abs(number) < 2**31 else repr(float(number))


def _count_uses(results: Sequence[Scalar]) -> Counter[Term]:
    uses: Counter[Term] = Counter()
    waiting = list(results)
    while waiting:
        term = waiting.pop()
        if isinstance(term, Term):
            uses[term] += 1
            waiting += term.operands if uses[term] == 1 else ()
    return uses


class _Writer:
    def __init__(self) -> None:
        self._texts: dict[Term, tuple[str, Binding]] = {}
        self._versions: Counter[str] = Counter()

    def name(self, term: Term) -> str:
        """A number at the end keeps a name apart from C++'s keywords and macros, and from itself."""
        stem = re.sub("[^a-z0-9]+", "_", (term.name or "t").lower()).strip("_")
        stem = stem if stem[:1].isalpha() else f"t{stem}"
        name = f"{stem}_{self._versions[stem]}"
        self._versions[stem] += 1
        self._texts[term] = name, Binding.CALL
        return name

    def text(self, value: Scalar, tighter_than: int = 0) -> str:
        if isinstance(value, Term):
            text, binding = self._texts[value]
        else:
            text, binding = _literal(value), Binding.PREFIX
        return text if binding > tighter_than else f"({text})"

    def spell(self, term: Term) -> str:
        first, *rest = term.operands
        if term.binding is Binding.CALL:
            text = f"{term.spelling}({', '.join(map(self.text, term.operands))})"
        elif term.binding is Binding.PREFIX:
            text = term.spelling + self.text(first, term.binding)
        elif term.binding is Binding.SUFFIX:
            text = self.text(first) + term.spelling
        else:
            left = self.text(first, max(term.binding - 1, Binding.LOGIC))
            text = f"{left} {term.spelling} {self.text(rest[0], term.binding)}"
        self._texts[term] = text, term.binding
        return text


def count_operations(results: Sequence[Scalar]) -> int:
    count = sum(term.num_operations for term in _count_uses(results) if term.operands)
    if count > MAX_OPERATIONS:
        raise Unsupported(f"it has {count:,} operations once unrolled; the limit is {MAX_OPERATIONS:,}")
    return count


def steps_of(results: Sequence[Scalar]) -> list[Term]:
    """Each comes after its operands."""
    return sorted((term for term in _count_uses(results) if term.operands), key=lambda term: term.serial)


def write_lambda(
    name: str, inputs: Sequence[Term], attributes: Sequence[Term], results: Sequence[Scalar]
) -> str:
    uses = _count_uses(results)
    writer = _Writer()
    typed = [("auto", term) for term in inputs] + [("dlop::Attribute", term) for term in attributes]
    parameters = [f"{kind} {writer.name(term)}" if term in uses else kind for kind, term in typed]
    lines = [f"constexpr auto {name} = []({', '.join(parameters)}) {{"]
    for term in steps_of(results):
        text = writer.spell(term)
        if term.name or uses[term] > 1 or (len(text) > _LONGEST_TEXT and term not in results):
            lines.append(f"  const auto {writer.name(term)} = {text};")
    returned = ", ".join(map(writer.text, results))
    lines.append(f"  return {returned};" if len(results) == 1 else f"  return dlop::Values{{{returned}}};")
    return "\n".join([*lines, "};\n"])


def write_library(name: str, statement: str, doc: str | None, onnx_domain: str | None) -> str:
    """`statement` defines an op, and gives its OpDef."""
    if doc:
        statement += f"\n      .doc({string_literal(inspect.cleandoc(doc))})"
    if onnx_domain:
        statement += f'\n      .extension("dlop.onnx_domain", 1, "{onnx_domain}")'
    return f"DLOP_LIBRARY({name}, lib) {{\n  {statement};\n}}\n"


def string_literal(text: str) -> str:
    """Every byte but plain ASCII is escaped, so the text stays text, in any encoding."""
    plain = {chr(byte): chr(byte) for byte in range(32, 127) if chr(byte) not in '"\\?'} | {"\n": "\\n"}
    encoded = text.replace("\0", "").encode(errors="replace")
    return '"' + "".join(plain.get(chr(byte), f"\\{byte:03o}") for byte in encoded) + '"'
