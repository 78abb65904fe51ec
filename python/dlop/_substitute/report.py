"""What was replaced, and why an op was not used."""

import collections
import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Site:
    """A place where an op now runs."""

    op: str
    where: str
    replaced: tuple[str, ...]  # the operations
    attributes: dict[str, Any]
    error: float  # the largest at ordinary scales, against the region in f64, relative to the largest element

    def __str__(self) -> str:
        given = "".join(f", {name}={value!r}" for name, value in self.attributes.items())
        return f"{self.where}: {' '.join(self.replaced)}{given}; error {self.error:.1e}"


@dataclass(frozen=True)
class Miss:
    """The region that came nearest to an op, and why it stays."""

    op: str
    why: str
    where: str = ""
    operations: tuple[str, ...] = ()
    # Less is nearer: first 0 if only a rule forbids it, 1 if it failed a trial, and 2 if it is unlike.
    distance: tuple[float, ...] = field(default=(3,), repr=False)

    def __str__(self) -> str:
        nearest = f"nearest is {self.where}: {' '.join(self.operations)}\n  " if self.operations else ""
        return nearest + self.why


class Report:
    """What a substitution has done. Print it, or read `sites`, `misses`, `counts` and `seconds`."""

    def __init__(self, ops: list[str]) -> None:
        self._ops = ops
        self._sites: dict[tuple[str, str, int], Site] = {}
        self._nearest: dict[str, Miss] = {}
        self._repeats: collections.Counter[tuple[str, str]] = collections.Counter()
        self.seconds = 0.0  # that the search has taken

    @property
    def sites(self) -> list[Site]:
        """Each place once, as it was last traced, with its largest error so far."""
        return list(self._sites.values())

    @property
    def counts(self) -> dict[str, int]:
        """The number of sites of each op that has any."""
        return dict(collections.Counter(site.op for site in self.sites))

    @property
    def misses(self) -> dict[str, Miss]:
        """For each op that has no site, the nearest miss."""
        unused = (op for op in self._ops if op not in self.counts)
        return {op: self._nearest.get(op) or Miss(op, "no graph has been searched yet") for op in unused}

    def _start_trace(self) -> None:
        """The sites that follow may be earlier ones, met again."""
        self._repeats.clear()

    def _add_sites(self, sites: list[Site]) -> None:
        for site in sites:
            self._repeats[site.op, site.where] += 1
            key = site.op, site.where, self._repeats[site.op, site.where]
            error = max(site.error, self._sites.get(key, site).error)
            self._sites[key] = dataclasses.replace(site, error=error)

    def _add_miss(self, miss: Miss) -> None:
        if miss.op not in self._nearest or miss.distance < self._nearest[miss.op].distance:
            self._nearest[miss.op] = miss

    def __str__(self) -> str:
        lines = []
        for op, count in self.counts.items():
            sites = [site for site in self.sites if site.op == op]
            largest = max(site.error for site in sites)
            lines.append(f"{op}: {count} site{'s' * (count > 1)}, largest error {largest:.1e}")
            lines += [f"  {site}" for site in sites]
        lines += [f"{op}: no site\n  {miss}" for op, miss in self.misses.items()]
        return "\n".join(lines)

    __repr__ = __str__
