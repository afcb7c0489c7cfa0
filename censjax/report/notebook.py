"""Shows results in Jupyter. Nothing here refits, so showing a result takes no time."""

from collections.abc import Iterable
from html import escape

from censjax.report.tables import table
from censjax.results import summary as text
from censjax.results.comparison import Comparison
from censjax.results.result import Result


def result_html(fit: Result) -> str:
    facts = "; ".join(f"{label}: {value}" for label, value in ({"Outcome": fit.outcome} | fit.table_facts()).items())
    estimates = fit.tidy().rename_axis(None).to_html(float_format=text.number, formatters={"p_value": "{:.3f}".format})
    return _page(fit.title, estimates, [facts, *fit.notes])


def comparison_html(comparison: Comparison) -> str:
    return _page(comparison.title, table(comparison).to_html(), [*map(str, comparison.tests), *comparison.notes])


def _page(title: str, body: str, paragraphs: Iterable[str]) -> str:
    below = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs)
    # Without these classes, Jupyter would typeset the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(title)}</strong></p>{body}{below}</div>'
