"""What every benchmark shares: interleaved timing, and rows that set a ratio beside its target."""

import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def _time(work: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in repeat(None, calls):
        work()
    return (time.perf_counter() - start) / calls


def best_times(*sides: Callable[[], object], rounds: int = 25, round_seconds: float = 0.02) -> list[float]:
    """Each side's best seconds per call. The sides take turns, so that noise falls on all alike."""
    counts = []
    for work in sides:
        work()
        calls = 1
        while (seconds := _time(work, calls)) * calls < round_seconds / 4:
            calls *= 4
        counts.append(max(1, round(round_seconds / seconds)))
    turns = [[_time(work, calls) for work, calls in zip(sides, counts, strict=True)] for _ in range(rounds)]
    return [min(times) for times in zip(*turns, strict=True)]


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def report(
    work: str,
    ours: float,
    peer_name: str,
    peer: float,
    at_most: float | None = None,
    unit: Callable[[float], str] = duration,
) -> None:
    """Print our figure over the peer's, and whether that ratio meets the target `at_most`."""
    ratio = ours / peer
    verdict = "" if at_most is None else f"target <= {at_most:.3g}  {'met' if ratio <= at_most else 'MISSED'}"
    print(
        f"{work:<52} {unit(ours):>9} | {peer_name:<28} {unit(peer):>9} | {ratio:6.3f}x  {verdict}",
        flush=True,
    )
