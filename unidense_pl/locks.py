"""Locks between processes, on one machine or on several that share a folder. One ends with its process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from unidense_pl.errors import UserError

FOLDER_LOCK = ".unidense-pl.lock"
PATIENCE = 6.0  # seconds; the workers of a killed process hold its locks for up to five


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """`path` is the lock's own file, which exists only while it is needed."""
    with FileLock(path, timeout):
        try:
            yield
        finally:
            # Whoever waits on the removed file notices that, and makes a new one. Windows removes it on release.
            with suppress(OSError):
                path.unlink()


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuses a folder that another command is writing to. A new one that stays empty is removed again."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = folder / FOLDER_LOCK
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(lock, PATIENCE):
            yield
    except Timeout as error:
        raise UserError(f"another unidense-pl is writing to {folder}. Wait for it to end, or stop it.") from error
    finally:
        with suppress(OSError):
            for path in new:
                path.rmdir()
