"""Where the bytes of prepared data come from: a folder, or a URL with a cache that all jobs on a node share."""

import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from fsspec.core import url_to_fs
from platformdirs import user_cache_path

from unidense_pl.errors import UserError, first_line

RETRY_PAUSES = (0.5, 2, 10, 30, 60)  # seconds
BUSY = 429, 500, 502, 503, 504  # HTTP statuses that are worth another try
GONE = 404, 410
MOST_RESERVE = 64 * 2**30  # bytes that the cache leaves free, since checkpoints may go to the same disk
REPAIR = "Copy it again, or rerun `unidense-pl prepare`, which rebuilds only the shards that are damaged."


class ShardFile(NamedTuple):
    name: str
    size: int
    identity: str  # follows from its content, so that the cache never serves a stale copy
    split_size: int  # the bytes of all shards of its split


class Store:
    def __init__(self, location: str, cache: str | None = None) -> None:
        self.location = location.removeprefix("simplecache::")  # fsspec's cache would copy again for each process
        self.remote = "://" in self.location and not self.location.startswith("file://")
        self.cache = Path(cache).expanduser() if cache else user_cache_path("unidense-pl") / "shards"

    def read(self, name: str, fix: str = REPAIR) -> bytes:
        """A small file, which is never cached."""
        return self._attempt(name, lambda files, path: files.cat_file(path), fix=fix)

    def check_size(self, shard: ShardFile) -> None:
        if self.remote and self._copy(shard).is_file():
            return
        size = self._attempt(shard.name, lambda files, path: files.size(path))
        if size not in (shard.size, None):
            raise UserError(
                f"the shard {self.location}/{shard.name} is truncated or changed: "
                f"it has {size} bytes, not {shard.size}. {REPAIR}"
            )

    def read_part(self, shard: ShardFile, start: int, end: int, streaming: bool) -> bytes:
        """A caller that is `streaming` will want the rest too, so a remote shard is then fetched whole."""
        if not self.remote:
            return self._read_range(shard, start, end)
        copy = self._copy(shard)
        try:
            if not copy.is_file():
                self.cache.mkdir(parents=True, exist_ok=True)
                with FileLock(copy.with_suffix(".lock")):  # others wait, and then find the copy
                    part = None if copy.is_file() else self._fetch(shard, start, end, streaming)
                if part is not None:
                    return part
            with copy.open("rb") as stream:
                stream.seek(start)
                return stream.read(end - start)
        except OSError as error:
            raise UserError(
                f"cannot keep shards in {self.cache}: {error.strerror or error}. Name another folder with --data.cache."
            ) from error

    def discard_copy(self, shard: ShardFile) -> None:
        if self.remote:
            self._copy(shard).unlink(missing_ok=True)

    def _copy(self, shard: ShardFile) -> Path:
        return self.cache / f"{shard.identity}.tar"

    def _fetch(self, shard: ShardFile, start: int, end: int, streaming: bool) -> bytes | None:
        """The bytes that were asked for, or None once the whole shard is in the cache."""
        copy = self._copy(shard)
        partial = copy.with_suffix(".partial")
        has_room = shutil.disk_usage(self.cache).free > shard.size + min(shard.split_size, MOST_RESERVE)
        if streaming and has_room:
            self._attempt(shard.name, lambda files, path: files.get_file(path, str(partial)), patient=True)
        else:
            content = self._read_range(shard, start, end)
            whole = len(content) == shard.size
            if not has_room and (streaming or whole):
                warnings.warn(f"{self.cache} is too full for more shards, so reading is slow.", stacklevel=1)
            if not (whole and has_room):
                return content[start:end] if whole else content
            partial.write_bytes(content)
        partial.replace(copy)
        return None

    def _read_range(self, shard: ShardFile, start: int, end: int) -> bytes:
        """Or the whole shard, from a server without range requests."""

        def request(files: Any, path: str) -> bytes:
            if not self.location.startswith(("http://", "https://")):
                return files.cat_file(path, start=start, end=end)
            # Given `start` and `end`, fsspec would fetch such a whole shard and then throw it away.
            headers = files.kwargs.get("headers", {}) | {"Range": f"bytes={start}-{end - 1}"}
            return files.cat_file(path, headers=headers)

        return self._attempt(shard.name, request, patient=True)

    def _attempt(self, name: str, action: Callable[[Any, str], Any], patient: bool = False, fix: str = REPAIR) -> Any:
        """It outlasts a busy server's bad minute, as a run of days should; if `patient`, an unreachable one's too.

        A wrong address should fail at once, so the first requests are not patient.
        """
        pauses = list(RETRY_PAUSES if self.remote else ())
        url = self.location if "://" in self.location else Path(self.location).expanduser().absolute()
        while True:
            try:
                # Looked up for each use, because a connection does not survive the fork into a loader's worker.
                files, root = url_to_fs(url)
                return action(files, f"{root.rstrip('/')}/{name}")
            except Exception as raised:  # each protocol has exceptions of its own
                error = _true_cause(raised)
                if isinstance(error, FileNotFoundError):
                    raise UserError(f"{self.location}/{name} is missing. {fix}") from error
                if not (pauses and (patient or getattr(error, "status", None) in BUSY)):
                    raise UserError(f"cannot read {self.location}/{name}: {first_line(error)}") from error
                time.sleep(pauses.pop(0))


def _true_cause(error: Exception) -> Exception:
    """Asked for a size, fsspec's HTTP reports any failure as a missing file."""
    cause = error.__cause__
    is_http = isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp")
    return cause if is_http and isinstance(cause, Exception) and getattr(cause, "status", None) not in GONE else error
