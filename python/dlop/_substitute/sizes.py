"""The sizes at which a region is tried."""

import itertools
import math
from collections.abc import Iterator, Mapping

from dlop._substitute.graph import Kind, Region, Sizes, Varying

_USUAL = 2**14  # elements in the largest tensor of most trials
MOST = 2**21  # and of a trial that is about sizes
_FAR = 2**14  # for a size that enters the values, whose effect may grow slowly
_LAST_RESORT = 2**25  # for a region that runs at no smaller sizes


def largest(region: Region, sizes: Sizes) -> int:
    return max(math.prod(value.shape_at(sizes)) for value in region.values)


def _symbols(region: Region) -> list[str]:
    varying = (size for value in region.values for size in value.shape if isinstance(size, Varying))
    read = (symbol for node in region.nodes for symbol in node.symbols)
    return list(dict.fromkeys([*(symbol for size in varying for symbol in size.symbols), *read]))


def lengths(region: Region) -> set[str]:
    """The symbols in the last sizes of its float inputs."""
    ends = [value.shape[-1] for value in region.inputs if value.is_float and value.shape]
    return {symbol for size in ends if isinstance(size, Varying) for symbol in size.symbols}


def _as_numbers(region: Region) -> list[str]:
    """The symbols that enter its values, and not only its shapes."""
    readers = (node for node in region.nodes if node.kind is Kind.COMPUTE or not node.inputs)
    return list(dict.fromkeys(symbol for node in readers for symbol in node.symbols))


def _fixed(region: Region) -> set[int]:
    return {size for value in region.values for size in value.shape if isinstance(size, int)}


def _products(region: Region) -> dict[int, tuple[int, ...]]:
    """The fixed sizes that a reshape makes out of others."""
    found = {}
    for node in region.nodes:
        shapes = [value.shape for value in node.inputs[:1] + node.outputs]
        for whole, parts in itertools.permutations(shapes, 2):
            fixed = [size if isinstance(size, int) else 0 for size in parts if size != 1]
            for start, stop in itertools.combinations(range(len(fixed) + 1), 2):
                product = math.prod(fixed[start:stop])
                if stop > start + 1 and product and product in whole and product not in parts:
                    found[product] = tuple(fixed[start:stop])
    return found


def _pinned(region: Region) -> set[int]:
    """The fixed sizes that no other may stand for: a node cuts them, or a constant seems made from them."""
    pinned: set[int | Varying] = set()
    for node in region.nodes:
        ends = node.inputs + node.outputs
        counts = {math.prod(size for size in each.shape if isinstance(size, int)) for each in ends}
        if node.bounds or (node.kind is Kind.MOVE and node.inputs and len(counts) > 1):
            shapes = [set(value.shape) for value in node.inputs + node.outputs]
            pinned |= set.union(*shapes) - set.intersection(*shapes) | set(node.bounds)
    numbers = [abs(each) for each in region.numbers if isinstance(each, int | float)]
    for size in _fixed(region) - {0, 1}:
        made = size, size - 1, 1 / size, 1 / (size - 1), size**0.5, size**-0.5
        if any(math.isclose(a, b, rel_tol=1e-6) for a in made for b in numbers):
            pinned.add(size)
    return {size for size in pinned if isinstance(size, int)}


def _with_products(region: Region, sizes: Sizes) -> dict[str | int, int]:
    found = dict(sizes)
    for product, parts in sorted(_products(region).items()):
        found[product] = math.prod(found.get(part, part) for part in parts)
    return {name: size for name, size in found.items() if name != size}


def _shrunk(region: Region, sizes: Sizes) -> Sizes:
    """With stand-ins for the largest fixed sizes, until the region is small."""
    found, fixed = dict(sizes), _fixed(region)
    stand_ins = (size for size in itertools.count(24, 16) if size not in fixed and size not in sizes.values())
    for size in sorted(fixed - _pinned(region) - _products(region).keys(), reverse=True):
        if largest(region, found) <= _USUAL or size <= (stand_in := next(stand_ins)):
            break
        found = _with_products(region, {**found, size: stand_in})
    return found


def _distinct(region: Region, rows: Iterator[int], long: Iterator[int]) -> dict[str | int, int]:
    """A size for each symbol that no other axis has, so that no two axes can be mistaken for each other."""
    last = lengths(region)
    found: dict[str | int, int] = {}
    for symbol in _symbols(region):
        taken = {*_fixed(region), *found.values()}
        found[symbol] = next(size for size in (long if symbol in last else rows) if size not in taken)
    return found


def first_sizes(region: Region, examples: Mapping[str, int]) -> Iterator[Sizes]:
    """Sizes for most trials, best first. The first at which the region runs will do."""
    small = _distinct(region, itertools.count(2), itertools.count(32, 16))
    seen: dict[str | int, int] = {symbol: examples[symbol] for symbol in _symbols(region)}
    mixed = small | {symbol: examples[symbol] for symbol in lengths(region)}
    shrunk = [_shrunk(region, each) for each in (small, mixed, seen)]
    # Many long axes, as a convolution has, multiply.
    shrunk[:2] = sorted(shrunk[:2], key=lambda each: max(largest(region, each), 8 * _USUAL))
    tried = []
    for sizes in *shrunk, small, mixed, seen:
        if sizes not in tried and largest(region, sizes) <= _LAST_RESORT:
            tried.append(sizes)
            yield sizes


def other_sizes(region: Region, first: Sizes, examples: Mapping[str, int], least: int) -> list[Sizes]:
    """Each size in turn is made as small as it can be, and as large as it was seen if there is room."""
    symbols = _symbols(region)
    odd = _distinct(region, itertools.count(3, 2), itertools.count(13, 2))
    found: list[Sizes] = [{**first, **odd}, *({**first, symbol: least} for symbol in symbols)]
    wanted: list[tuple[str | int, int]] = [(each, examples[each] * n) for each in symbols for n in (1, 2)]
    wanted += [(symbol, _FAR) for symbol in _as_numbers(region)]
    wanted += [(size, size) for size in first if isinstance(size, int) and size not in _products(region)]
    for name, size in wanted:
        while largest(region, sizes := _with_products(region, {**first, name: size})) > MOST and size > 1:
            size //= 2
        found.append(sizes)
    return [sizes for at, sizes in enumerate(found) if sizes != first and sizes not in found[:at]]


def sizes_past_bounds(region: Region, first: Sizes) -> list[list[Sizes]]:
    """For each symbol and each of the nodes' bounds, some sizes at which the symbol is past the bound."""
    bounds = {abs(bound) for node in region.nodes for bound in node.bounds if 1 < abs(bound) < 2**31 - 1}
    found: list[list[Sizes]] = []
    for symbol, bound in itertools.product(_symbols(region), sorted(bounds)):
        multiple = (bound // first[symbol] + 1) * first[symbol]
        found.append([{**first, symbol: size} for size in sorted({bound + 1, multiple, 2 * bound})])
    return found
