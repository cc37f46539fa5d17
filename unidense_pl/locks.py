"""One command at a time in a folder, on one machine or on several that share it. A lock ends with its process."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from unidense_pl.errors import UserError
from unidense_pl.files import remove_partials

FOLDER_LOCK = ".unidense-pl.lock"
PATIENCE = 6.0  # seconds; the workers of a killed process hold its lock for up to five
UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuses a folder that another command is writing to. A new one that stays empty is removed again."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    path = folder / FOLDER_LOCK
    was_left = path.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, PATIENCE, fallback_to_soft=False)  # a soft one would outlive a process on another node
    if _acquired(lock, folder) and was_left:  # by a process that was killed, perhaps in the middle of a file
        remove_partials(folder)
    try:
        yield
    finally:
        # Whoever waits on the removed file notices that, and makes a new one. Windows removes it on release.
        with suppress(OSError):
            path.unlink()
        lock.release()
        with suppress(OSError):
            for made in new:
                made.rmdir()


def _acquired(lock: FileLock, folder: Path) -> bool:
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"another unidense-pl is writing to {folder}. Wait for it to end, or stop it.") from error
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise UserError(f"cannot write to {folder}: {error.strerror or error}.") from error
        print(f"The file system of {folder} has no locks, so start only one command at a time there.", file=sys.stderr)
    return lock.is_locked
