"""Runs the manual's examples and the notebooks, and checks its links and its list of public names."""

import json
import re
from pathlib import Path

import jax
import matplotlib
import pytest

import censjax as cj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def code_of(path):
    """A page's `python` blocks, or a notebook's cells. A `py` block needs a cluster, and is only compiled."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    for sketch in re.findall(r"```py\n(.*?)```", text, flags=re.DOTALL):
        compile(sketch, path.name, "exec")
    return re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)


@pytest.mark.parametrize("path", [path for path in PAGES + NOTEBOOKS if code_of(path)], ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    try:
        for block in code_of(path):
            exec(compile(block, path.name, "exec"), names)
    finally:
        jax.config.update("jax_enable_x64", False)
        pytest.importorskip("matplotlib.pyplot").close("all")
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert {*cj.__all__, *cj.core.__all__} <= listed
