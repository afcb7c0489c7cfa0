"""Sends a command's result to the screen, or to a file that is replaced whole or not at all."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from censjax.errors import OptionError
from censjax.runtime.files import replacing

FORMATS = {".txt": "text", ".json": "json", ".csv": "csv", ".tex": "latex"}


def format_of(output: str | None) -> str:
    suffix = Path(output or "").suffix.lower()
    if suffix not in (*FORMATS, "", ".log", ".out"):
        raise OptionError(f"No format has the extension {suffix}. Use one of {', '.join(FORMATS)}, or give --format.")
    return FORMATS.get(suffix, "text")


def check_writable(output: str, source: str | None) -> None:
    """Find a fault before a long fit, and not after it."""
    target = Path(output).expanduser().resolve()
    if os.path.exists(target) and not os.path.isfile(target):
        raise OptionError(f"The output {output} is not a plain file.")
    if not os.path.isdir(target.parent) or not os.access(target.parent, os.W_OK):
        raise OptionError(f"The output's folder, {target.parent}, does not exist or cannot be written.")
    with suppress(OSError):
        if source is not None and target.samefile(Path(source).expanduser()):
            raise OptionError(f"The output {output} would replace the data.")


def write(content: str, output: str | None) -> None:
    if output is None:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(content.encode(encoding, "backslashreplace").decode(encoding))
        return
    try:
        with replacing(Path(output).expanduser().resolve(), "x", "utf-8") as file:
            file.write(content)
    except OSError as error:
        raise OptionError(f"Cannot write {output}: {error.strerror}.") from error
