"""Runs cells of the conformance suite, records their verdicts, and writes docs/support.md from them all.

A cell's name is its target, transforms and feature, as in `torch-grad.vmap-saved`. Cells that have no
verdict yet always run. A cell that is wrong is reported, and is never recorded.
"""

import argparse
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="run the cells with such names again")
    patterns = parser.parse_args().patterns
    os.environ["DLOP_CACHE_DIR"] = str(ROOT / "build/cache")
    sys.path.insert(0, str(ROOT / "tests/support"))
    from conformance import cells, page, record

    _, verdicts = record.read()
    faults = 0
    for cell in cells.CELLS:
        before = verdicts.get(cell.name, record.MISSING)
        if before != record.MISSING and not any(re.search(pattern, cell.name) for pattern in patterns):
            continue
        try:
            verdicts[cell.name] = cells.verdict(cell)
        except Exception as error:
            faults += 1
            print(
                f"{cell.name} is WRONG: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
        else:
            if before not in (record.MISSING, verdicts[cell.name]):
                print(f"{cell.name}: {page.entry(before)} -> {page.entry(verdicts[cell.name])}", flush=True)
    record.write(verdicts)
    if not faults:
        page.FILE.write_text(page.text(record.read()[1]), encoding="utf-8")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
