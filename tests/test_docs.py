"""Runs the manual's examples and the notebooks, and checks its links and its list of public names."""

import json
import re
import runpy
from decimal import Decimal
from pathlib import Path

import jax
import matplotlib
import pytest

import censjax as cj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
REFRESH = runpy.run_path(str(ROOT / "docs/refresh.py"))
NUMBER = re.compile(r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)")


def code_of(path):
    """A page's `python` blocks, or a notebook's cells. A `py` block needs a cluster, and is only compiled."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    for sketch in re.findall(r"```py\n(.*?)```", text, flags=re.DOTALL):
        compile(sketch, path.name, "exec")
    return re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)


def reads_alike(found, shown):
    """The words must be the same. A number may differ in its last digit, or by 1%, as on another processor."""
    found, shown = (NUMBER.split(re.sub("=+", "=", " ".join(text.split()))) for text in (found, shown))
    if found[::2] != shown[::2]:
        return False
    for ours, theirs in zip(found[1::2], shown[1::2], strict=True):
        ours, theirs = (Decimal(number.replace(",", "")) for number in (ours, theirs))
        last = Decimal(10) ** theirs.as_tuple().exponent if theirs.as_tuple().exponent else 0
        if abs(ours - theirs) > max(last, abs(theirs) / 100):
            return False
    return True


@pytest.mark.parametrize("path", [path for path in PAGES + NOTEBOOKS if code_of(path)], ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    try:
        for block in code_of(path) if path.suffix == ".ipynb" else ():
            exec(compile(block, path.name, "exec"), names)
        for example, output in REFRESH["printed"](path, names) if path.suffix == ".md" else ():
            stale = f"The page's output is out of date. Run python docs/refresh.py {path.relative_to(ROOT)}"
            assert example["output"] is None or reads_alike(output, example["output"]), f"{stale}\n{output}"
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
    drawn = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert set(cj.__all__) - {"JointResult"} <= set(re.findall(r"^::: censjax\.(\w+)$", drawn, flags=re.MULTILINE))


def test_output_that_has_changed_is_noticed():
    assert reads_alike("x   0.0121  1,200", "x 0.0122 1,200")
    assert not reads_alike("x 0.0121", "x 0.0125") and not reads_alike("x 1", "y 1") and not reads_alike("x 1", "x 2")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebooks_show_their_output(path):
    cells = [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    kinds = {output["output_type"] for cell in cells for output in cell["outputs"]}
    assert all(cell["execution_count"] for cell in cells) and "execute_result" in kinds and "error" not in kinds
