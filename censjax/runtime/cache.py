"""A private folder of bounded size for compiled code. If it is missing, read-only or damaged, only time is lost."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from censjax.runtime.files import replacing

MAX_CACHE_BYTES = 256_000_000

_VARIABLE = "CENSJAX_CACHE"
_SUFFIX = ".program"
_DIGEST_BYTES = 32
_pauses: list[None] = []


def cache_folder() -> Path | None:
    """The folder, unless the cache is off or others could write there. What is found in it gets run."""
    setting = os.environ.get(_VARIABLE, "")
    if _pauses or setting.lower() in ("off", "0"):
        return None
    try:
        folder = Path(setting) if setting else platformdirs.user_cache_path("censjax", appauthor=False)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022) else None


@contextmanager
def cache_paused() -> Iterator[None]:
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def load(key: str) -> bytes | None:
    if (folder := cache_folder()) is None:
        return None
    path = folder / f"{key}{_SUFFIX}"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return payload if digest == hashlib.sha256(payload).digest() else None


def store(key: str, payload: bytes) -> None:
    """Keep an entry, and delete those that have gone unused for longest if the folder is full."""
    if (folder := cache_folder()) is None:
        return
    with suppress(OSError):
        with replacing(folder / f"{key}{_SUFFIX}") as file:
            file.write(hashlib.sha256(payload).digest() + payload)
        entries, used = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")], 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (used := used + status.st_size) > MAX_CACHE_BYTES:
                path.unlink()
