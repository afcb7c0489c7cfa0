"""Writes a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def replacing(target: Path, mode: str = "xb", encoding: str | None = None) -> Iterator[IO[Any]]:
    """A new file, which takes the target's place and permissions once it is complete."""
    # A rename within one folder is atomic.
    draft = target.with_name(f".censjax-{secrets.token_hex(8)}")
    try:
        with draft.open(mode, encoding=encoding) as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
