"""Finds inputs on each side of each boundary in a region. Samples alone would miss a narrow branch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dlop._substitute.adapter import Adapter, Array
from dlop._substitute.graph import Edge, Node, Region, Sizes, Value
from dlop._substitute.trials import FORMATS, Sampler, Trial, rounded

_CROSSINGS = 6  # that are followed for each edge
_HALVINGS, _HALVINGS_TO_NEAR = 40, 6

_Point = tuple[list[Array], bool]  # inputs, and whether gradients can be compared there


def _shifts(node: Node) -> list[Edge]:
    """Where `x - c` is 0. A smooth region needs such a step to single out a narrow interval."""
    varying = [value for value in node.inputs if not value.is_constant]
    is_shift = node.operation.lower() in ("add", "sub", "subtract", "rsub") and len(varying) == 1
    return [Edge(node.outputs[0], 0)] if is_shift and node.outputs[0].is_float else []


def at_shifts(
    region: Region, sizes: Sizes, floats: str | None, adapter: Adapter, sampler: Sampler
) -> Iterator[Trial]:
    """No branch changes there, so such a point need not exist."""
    if shifts := Branches(region, sizes, floats, adapter, sampler, _shifts):
        for scale in 1, 1e-3, 0.1, 10, 1e3:
            shifts.note(sampler.about(scale))
        for trial in shifts.trials("gives 0"):
            yield dataclasses.replace(trial, gradient_scale=None, is_exact=False)


class Branches:
    """An edge's margin is its value less its threshold, so the margin's sign tells the branch."""

    def __init__(
        self,
        region: Region,
        sizes: Sizes,
        floats: str | None,
        adapter: Adapter,
        sampler: Sampler,
        edges_of: Callable[[Node], Sequence[Edge]] = lambda node: node.edges,
    ) -> None:
        self._region, self._sizes, self._floats = region, sizes, floats
        self._adapter, self._sampler = adapter, sampler
        self._edges = [
            (node, edge) for node in region.nodes for edge in edges_of(node) if self._sources(edge)
        ]
        self._truths = [
            value
            for node in region.nodes
            for value in node.outputs
            if value.dtype == "bool" and not value.is_constant
        ]
        compared = (each for _, edge in self._edges for each in edge[:2] if isinstance(each, Value))
        self._wanted = list(dict.fromkeys([*compared, *self._truths]))
        self._seen: list[tuple[list[Array], list[Array]]] = []  # inputs, and each edge's margin there
        self._outcomes: set[tuple[Value, bool]] = set()

    def __bool__(self) -> bool:
        return bool(self._edges)

    def _sources(self, edge: Edge) -> set[Value]:
        """The region's inputs on which an edge depends."""
        found = {each for each in edge[:2] if isinstance(each, Value)}
        for node in reversed(self._region.nodes):
            found.update(node.inputs if found.intersection(node.outputs) else ())
        return found.intersection(self._region.inputs)

    def _evaluate(self, inputs: list[Array], sizes: Sizes) -> tuple[list[Array], dict[Value, Array]]:
        arrays = self._adapter.run(self._region, inputs, self._wanted, sizes, self._floats)
        found = dict(zip(self._wanted, arrays, strict=True))
        margins = []
        for _, (value, threshold, _) in self._edges:
            limit = found[threshold] if isinstance(threshold, Value) else np.asarray(threshold)
            limit = rounded(limit, value.dtype_with(self._floats)) if value.is_float else limit
            margins.append(np.asarray(np.subtract(found[value], limit, dtype=np.float64)))
        return margins, found

    def note(self, trial: Trial) -> None:
        """Of a trial that has passed."""
        if self._wanted and trial.sizes == self._sizes:
            margins, found = self._evaluate(trial.inputs, self._sizes)
            self._seen.append((trial.inputs, margins))
            self._outcomes.update((each, bool(x)) for each in self._truths for x in np.unique(found[each]))

    def is_touched(self, trial: Trial) -> bool:
        """Whether an element lies so near an edge that rounding decides its slope."""
        margins = self._evaluate(trial.inputs, trial.sizes)[0] if self._edges else []
        distances = (np.abs(each) for each in margins)
        return any(((x > 0) & (x < 16 * FORMATS["f32"].unit * np.median(x))).any() for x in distances)

    def _halve(self, index: int, element: int, below: list[Array], above: list[Array]) -> Iterator[_Point]:
        """Inputs between these two on either side of an edge: first near it, and then the nearest there are.

        At the nearest, rounding decides which slope applies, so only values can be compared.
        """
        for done in range(_HALVINGS):
            if done == _HALVINGS_TO_NEAR:
                yield from ((below, True), (above, True))
            ends = zip(self._region.inputs, below, above, strict=True)
            middle = [self._sampler.fit(value, (a + b) / 2) if value.is_float else a for value, a, b in ends]
            margin = self._evaluate(middle, self._sizes)[0][index].flat[element]
            below, above = (middle, above) if margin <= 0 else (below, middle)
        yield from ((below, False), (above, False))

    def _crossings(self, index: int) -> Iterator[_Point]:
        def has_usual_integers(inputs: Sequence[Array]) -> bool:
            ends = zip(self._region.inputs, inputs, self._seen[0][0], strict=True)
            return all(
                np.isfinite(a).all() if value.is_float else np.array_equal(a, b) for value, a, b in ends
            )

        seen = [each for each in self._seen if has_usual_integers(each[0])]
        margins = np.stack([each[1][index].reshape(-1) for each in seen])
        below, above = np.where(margins < 0, -margins, np.inf), np.where(margins > 0, margins, np.inf)
        elements = np.flatnonzero(np.isfinite(below.min(0) + above.min(0)))
        for element in self._sampler.random.permutation(elements)[:_CROSSINGS]:
            ends = seen[below[:, element].argmin()][0], seen[above[:, element].argmin()][0]
            yield from self._halve(index, element, *ends)

    def trials(self, event: str = "changes branch") -> Iterator[Trial]:
        """Each must be noted once it has passed, since it may lie within a later edge's narrow branch."""
        for index, (node, edge) in enumerate(self._edges):
            if edge.value.is_float:
                for inputs, has_slope in self._crossings(index):
                    scale = max(float(np.abs(each).max()) for each in inputs)
                    name = f"where its {node.operation} {event}"
                    yield Trial(
                        name, inputs, self._sizes, max(scale, 1), 1 if has_slope else None, is_exact=True
                    )

    def _signs(self, index: int) -> set[float]:
        return {float(sign) for _, margins in self._seen for sign in np.unique(np.sign(margins[index]))}

    def _is_covered(self, index: int) -> bool:
        edge, signs = self._edges[index][1], self._signs(index) & {-1, 0, 1}
        if edge.is_equality or not edge.value.is_float:
            return 0 in signs and len(signs) > 1
        return {-1, 1} <= signs

    def _are_covered_together(self, a: int, b: int) -> bool:
        """Edges on different inputs can each take either branch, whatever the other does."""
        edges = [self._edges[each][1] for each in (a, b)]
        if self._sources(edges[0]) & self._sources(edges[1]) or not all(
            each.value.is_float for each in edges
        ):
            return True
        pairs: set[int] = set()
        for _, margins in self._seen:
            x, y = (
                margins[at] == 0 if edge.is_equality else margins[at] > 0
                for at, edge in zip((a, b), edges, strict=True)
            )
            try:
                pairs.update(np.unique(2 * x + y))
            except ValueError:  # their elements do not meet one to one
                pairs.update(np.unique(np.add.outer(2 * np.unique(x), np.unique(y))))
        return len(pairs) == 4

    def untried(self) -> Node | None:
        """A node with a branch that no trial has taken."""
        places = range(len(self._edges))
        missed = itertools.chain(
            (self._edges[at][0] for at in places if not self._is_covered(at)),
            (each.producer for each in self._truths if not {(each, False), (each, True)} <= self._outcomes),
            (
                self._edges[b][0]
                for a, b in itertools.combinations(places, 2)
                if not self._are_covered_together(a, b)
            ),
        )
        return next(missed, None)
