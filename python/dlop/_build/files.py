"""Write files whole or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dlop._core.errors import Error


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """An empty folder from which a file can be renamed to `target`."""
    try:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise Error(f"cannot write '{target}': it is not a regular file")
        scratch = tempfile.TemporaryDirectory(prefix=".dlop-", dir=target.resolve().parent)
    except OSError as error:
        raise Error(f"cannot write '{target}': {error.strerror}") from None
    with scratch as name:
        yield Path(name)


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, as far as that opens it to nobody else."""
    status = old.stat()
    for owners in (status.st_uid, -1), (-1, status.st_gid):
        with contextlib.suppress(OSError):
            os.chown(new, *owners)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != status.st_gid:
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def move_into_place(finished: Path, target: Path) -> None:
    """Replace `target` in one step. A process that has the old file open or loaded keeps the old file."""
    with finished.open("rb") as file:
        os.fsync(file.fileno())
    if target.exists():
        _copy_access(target, finished)
    finished.replace(target.resolve())
