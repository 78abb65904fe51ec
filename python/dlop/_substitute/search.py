"""Chooses the regions of a graph that ops replace."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dlop._core.op import Op
from dlop._substitute import fitting, regions, sizes
from dlop._substitute.adapter import Adapter, Call
from dlop._substitute.graph import Graph, Kind, Node, Region
from dlop._substitute.ops import obstacle, shown_outputs, unusable
from dlop._substitute.report import Miss, Report, Site
from dlop._substitute.screening import Screen, Screened
from dlop._substitute.verification import Verdict, verify

_MOST_NODES_TO_EXPLAIN = 13  # larger regions that leak a value are too many to list
_MOST_OVERLAPS_TO_EXPLAIN = 3  # for each op, since each takes a verification

_Choice = tuple[Region, Call, Verdict]


class _Candidate(NamedTuple):
    region: Region
    op: Op
    key: Hashable
    screened: Screened


def _computing(region: Region) -> list[Node]:
    return [node for node in region.nodes if node.kind is Kind.COMPUTE and not node.outputs[0].is_constant]


def _rank(candidate: _Candidate) -> tuple[int, ...]:
    """The larger region wins. Views and casts count last, and only if the call need not repeat them."""
    region, steps = candidate.region, fitting.num_steps(candidate.screened.alike[0])
    last = region.nodes[-1]
    ends_in_view = last.kind is Kind.MOVE and all(each.dtype == last.outputs[0].dtype for each in last.inputs)
    return -len(_computing(region)), steps, ends_in_view, -len(region.nodes)


def _is_padded(candidate: _Candidate, core: _Candidate) -> bool:
    """Whether it is the same call as `core`, in the place of more operations.

    Those then do less than a rounding, as `+ 1e-12` does, but what follows may rely on them.
    """

    def arguments(each: _Candidate) -> object:
        call = each.screened.alike[0]
        inputs = [x and (each.region.inputs[x.at], x.steps) for x in call.inputs]
        return inputs, call.attributes, sorted(y.at for y in call.outputs)

    is_larger = set(_computing(candidate.region)) > set(_computing(core.region))
    return is_larger and arguments(candidate) == arguments(core)


def _suits(call: Call, region: Region, graph: Graph) -> bool:
    """The call may have been verified for an earlier graph."""
    is_even = all(graph.sizes[symbol] % 2 == 0 for symbol in call.even)
    return is_even and fitting.takes(call, region, dict(graph.sizes.items()))


class Search:
    """It remembers what it has decided, so like layers cost one verification, in later graphs too.

    `progress` is told what is being done, how much of that is done, and how much there is.
    """

    def __init__(self, ops: Sequence[Op], progress: Callable[[str, int, int], None] | None = None) -> None:
        self.ops = list(ops)
        repeats = collections.Counter(op.__name__ for op in ops)
        self._names = {op: op.__qualname__ if repeats[op.__name__] > 1 else op.__name__ for op in ops}
        self.report = Report(list(self._names.values()))
        self._progress = progress or (lambda *_: None)
        self._usable = [op for op in ops if not unusable(op)]
        self._screened: dict[Hashable, dict[Op, Screened]] = {}
        self._verdicts: dict[tuple[Hashable, Op], tuple[Call | None, Verdict]] = {}
        for op, name in self._names.items():
            if reason := unusable(op):
                self.report._add_miss(Miss(name, reason, distance=(0,)))

    def _miss(self, op: Op, region: Region, why: str, *distance: float) -> None:
        operations = tuple(node.operation for node in region.nodes)
        size = -len(_computing(region))
        self.report._add_miss(
            Miss(self._names[op], why, region.nodes[-1].where, operations, (*distance, size))
        )

    def _unlike(self, op: Op, region: Region, error: float, examples: Mapping[str, int]) -> None:
        why = f"the results differ on ordinary inputs: by {error:.1e}"
        walls = [value.producer for value in region.inputs if value.producer and value.producer.fault]
        if spelled := {examples[symbol] for symbol in sizes.lengths(region)}.intersection(region.numbers):
            why += f"; its {min(spelled)} is a constant, but the length of a row may change"
        elif walls:
            why += f"; it cannot take in the {walls[0].operation} before it, which {walls[0].fault}"
        # Among unlike regions an error says little. A user expects to hear of the op's namesake, or else of a
        # whole formula and not of one product in it.
        is_namesake = any(node.operation.lower() in op.__name__.split("_") for node in region.nodes)
        steps = [node.operation.lower() for node in _computing(region) + walls]
        is_bare = steps in (["add"], ["mul"])
        distance = error / math.sqrt(min(len(steps), 8) or 1)
        self._miss(op, region, why, 2, error > 0.02 and not is_namesake, is_bare, distance)

    def _alike(self, region: Region, screen: Screen, ops: Sequence[Op], spare: int) -> Iterator[_Candidate]:
        """With `spare`, that many intermediate values are read outside, which the op would not give."""
        key = region.key
        known = self._screened.setdefault(key, {})
        for op in ops:
            params = op._forms[0]["inputs"]
            takes = sum(not param["optional"] for param in params) <= len(region.inputs) <= len(params)
            if not takes or len(region.outputs) > len(shown_outputs(op)) or not screen.calls(op, region):
                continue
            if op not in known:
                known[op] = screen(op, region)
            if known[op].alike:
                yield _Candidate(region, op, key, known[op])
            elif known[op].error < math.inf and not spare:
                self._unlike(op, region, known[op].error, screen.examples)

    def _candidates(self, graph: Graph, screen: Screen, looks: Sequence[int]) -> Iterator[_Candidate]:
        inputs = max(len(op._forms[0]["inputs"]) for op in self._usable)
        limits = regions.Limits(inputs, max(len(shown_outputs(op)) for op in self._usable))
        several = [op for op in self._usable if len(shown_outputs(op)) > 1]
        barren: set[Hashable] = set()

        def unless_barren(look: Hashable, some: Iterator[Region], ops: Sequence[Op]) -> list[_Candidate]:
            if look in barren:
                return []
            found = [each for region in some for each in self._alike(region, screen, ops, 0)]
            barren.update([] if found else [look])
            return found

        for node, look in zip(graph.nodes, looks, strict=True):
            self._progress("searching", node.position + 1, len(graph.nodes))
            yield from unless_barren(look, regions.ending_in(node, limits), self._usable)
            for other in regions.siblings(graph, node) if several else ():
                pair = look, looks[other.position], node.position - other.position
                yield from unless_barren(pair, regions.side_by_side(other, node, limits), several)

    def _explain(
        self, graph: Graph, screen: Screen, looks: Sequence[int], ops: Sequence[Op], seen: list[_Candidate]
    ) -> None:
        """Looks for regions that would be these ops', if nothing else read their intermediate values."""
        # A region that only adds a view to one of these stays for that one's reason.
        judged = {(each.op, *_computing(each.region)) for each in seen}
        limits = regions.Limits(max(len(op._forms[0]["inputs"]) for op in ops), 2, _MOST_NODES_TO_EXPLAIN)
        for node in dict(zip(reversed(looks), reversed(graph.nodes), strict=True)).values():
            for region in regions.ending_in(node, limits):
                last, *others = region.outputs
                if others and others[0].producer:
                    for each in self._alike(Region(region.nodes, region.inputs, [last]), screen, ops, 1):
                        if (each.op, *_computing(region)) in judged:
                            continue
                        why = f"something outside it needs the result of its {others[0].producer.operation}"
                        self._miss(each.op, region, why, 0 if each.screened.error < 1e-5 else 1.5, 1)

    def _verdict(self, candidate: _Candidate, graph: Graph, adapter: Adapter) -> tuple[Call | None, Verdict]:
        region, op, key, screened = candidate
        if (key, op) not in self._verdicts:
            self._verdicts[key, op] = None, Verdict(math.inf, passed=-1)
            for alike in screened.alike:
                call = fitting.typed(alike, region, screened.sizes)
                if call is None:
                    given = ", ".join(region.inputs[each.at].dtype for each in alike.inputs if each)
                    made = ", ".join(value.dtype for value in region.outputs)
                    verdict = Verdict(math.inf, f"the op has no kernel from {given} to {made}")
                else:
                    verdict = verify(region, call, screened.sizes, graph.sizes, adapter)
                if verdict.why_not is None:
                    self._verdicts[key, op] = call and dataclasses.replace(call, even=verdict.even), verdict
                    break
                if verdict.passed > self._verdicts[key, op][1].passed:
                    self._verdicts[key, op] = None, verdict
        return self._verdicts[key, op]

    def _accepted(self, candidate: _Candidate, graph: Graph, adapter: Adapter) -> _Choice | None:
        """Notes a miss if it is not."""
        region, op, _, screened = candidate
        if why := obstacle(region, screened.alike[0]):
            self._miss(op, region, why, 0 if screened.error < 1e-5 else 1.5, 0)
            return None
        call, verdict = self._verdict(candidate, graph, adapter)
        why = verdict.why_not if call is None else obstacle(region, call)
        if call and not _suits(call, region, graph):
            why = "the op does not serve the sizes that the model has"
        if call is None or why:
            self._miss(op, region, why or "", 1, -verdict.passed)
            return None
        return region, call, verdict

    def _choose(self, graph: Graph, adapter: Adapter) -> list[_Choice]:
        screen, looks = Screen(adapter, graph.sizes), regions.neighbourhoods(graph)
        candidates = sorted(self._candidates(graph, screen, looks), key=_rank)
        kin = collections.defaultdict(list)
        for each in candidates:
            kin[each.op, frozenset(each.region.inputs)].append(each)
        taken: dict[Node, Op] = {}
        overlaps: dict[Op, list[tuple[_Candidate, Op]]] = collections.defaultdict(list)
        chosen = []
        for done, candidate in enumerate(candidates, 1):
            self._progress("verifying", done, len(candidates))
            region, op = candidate.region, candidate.op
            nodes = [node for node in region.nodes if not node.outputs[0].is_constant]
            cores = (each for each in kin[op, frozenset(region.inputs)] if _is_padded(candidate, each))
            if rival := next((taken[node] for node in nodes if node in taken), None):
                overlaps[op].append((candidate, rival))
            elif any(self._verdict(core, graph, adapter)[0] for core in cores):
                continue
            elif choice := self._accepted(candidate, graph, adapter):
                taken |= dict.fromkeys(nodes, op)
                chosen.append(choice)
        missing = self.report.misses
        unused = [op for op in self._usable if op not in taken.values() and self._names[op] in missing]
        for op in unused:
            for candidate, rival in overlaps[op][:_MOST_OVERLAPS_TO_EXPLAIN]:
                if self._accepted(candidate, graph, adapter):
                    why = f"it overlaps a region that {self._names[rival]} has taken"
                    self._miss(op, candidate.region, why, 0, 2)
                    break
        if unused:
            self._explain(graph, screen, looks, unused, candidates)
        return sorted(chosen, key=lambda each: each[0].place.position)

    def run(self, graph: Graph, adapter: Adapter) -> list[tuple[Region, Call]]:
        """Regions that share no node, other than those that make constants, in the order of their places."""
        start = time.perf_counter()
        for op in self._usable:
            self.report._add_miss(Miss(self._names[op], "no region has tensors that fit its signature"))
        with np.errstate(all="ignore"):
            chosen = self._choose(graph, adapter) if self._usable else []
        self.report._add_sites(
            [
                Site(
                    self._names[call.op],
                    region.nodes[-1].where,
                    tuple(node.operation for node in region.nodes),
                    call.attributes,
                    float(verdict.error),
                )
                for region, call, verdict in chosen
            ]
        )
        self.report.seconds += time.perf_counter() - start
        return [(region, call) for region, call, _ in chosen]
