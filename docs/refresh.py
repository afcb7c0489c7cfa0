"""Runs the manual's examples, and rewrites the output and the figures that its pages show.

    python docs/refresh.py [page.md ...]

A `python` block may be followed by a block that starts with ```text title="Output", and then by an image. The tests
fail if such output is out of date.
"""

import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import pandas as pd

OUTPUT = '```text title="Output"\n'
EXAMPLE = re.compile(
    rf"```python\n(?P<code>.*?)```\n(?:\n{OUTPUT}(?P<output>.*?)```\n)?(?:\n!\[[^\]]*\]\((?P<figure>[^)]*)\))?",
    re.DOTALL,
)


def printed(page: Path, names: dict) -> Iterator[tuple[re.Match, str]]:
    """Run each example in turn, and give what it printed."""
    for example in EXAMPLE.finditer(page.read_text(encoding="utf-8")):
        wide = pd.option_context("display.width", 100, "display.max_columns", None)
        with wide, contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(example["code"], page.name, "exec"), names)
        yield example, "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def refresh(page: Path) -> None:
    from matplotlib import pyplot

    text, changes = page.read_text(encoding="utf-8"), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for example, output in printed(page, {"__name__": "example"}):
            if example["output"] is not None:
                changes.append((example.span("output"), output))
            if example["figure"] and pyplot.get_fignums():
                pyplot.savefig(page.parent / example["figure"], dpi=100)
            pyplot.close("all")
    for (start, end), output in reversed(changes):
        text = text[:start] + output + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    matplotlib.use("agg")
    shown = (page for page in sorted(Path(__file__).parent.rglob("*.md")) if OUTPUT in page.read_text(encoding="utf-8"))
    for page in map(Path, sys.argv[1:] or shown):
        refresh(page.resolve())
