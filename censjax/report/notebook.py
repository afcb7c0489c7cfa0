"""Shows results in Jupyter. Nothing here refits, so showing a result takes no time."""

from collections.abc import Iterable
from html import escape

from censjax.report import text
from censjax.report.fits import Fit, Fits
from censjax.report.tables import table


def result_html(fit: Fit) -> str:
    facts = "; ".join(f"{label}: {value}" for label, value in ({"Outcome": fit.outcome} | fit.table_facts()).items())
    estimates = fit.tidy().rename_axis(None).to_html(float_format=text.number, formatters={"p_value": text.p_value})
    return _page(fit.title, estimates, [facts, *fit.notes])


def comparison_html(comparison: Fits) -> str:
    return _page(comparison.title, table(comparison).to_html(), [*map(str, comparison.tests), *comparison.notes])


def _page(title: str, body: str, paragraphs: Iterable[str]) -> str:
    below = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs)
    # Without these classes, Jupyter would typeset the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(title)}</strong></p>{body}{below}</div>'
