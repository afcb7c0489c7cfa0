"""Runs a command whose arguments have been parsed."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import censjax
from censjax.cli import output
from censjax.cli.arguments import FILE_OPTIONS, MODELS, flag
from censjax.cli.demo import demo
from censjax.errors import DataError, OptionError


def run(options: dict[str, Any]) -> None:
    """Take out of `options` what is the command line's own, and pass the rest on."""
    command = options.pop("command")
    if command == "demo":
        demo()
        return
    target, cached = options.pop("output", None), not options.pop("no_cache", False)
    style = options.pop("format", None) or output.format_of(target)
    if target is not None:
        output.check_writable(target, options.get("file"))
    if command != "replicate":
        options = _with_data(command, options)

    # These import JAX, which a fault in the file or the formula need not wait for.
    from censjax.cli.cache import compile_cache
    from censjax.report.export import render
    from censjax.runtime.cache import cache_paused

    positional = [options.pop(name) for name in ("name", "formula", "data") if name in options]
    with compile_cache() if cached else cache_paused():
        work = getattr(censjax, command)
        outcome = (partial(_pooled, work) if "pool" in options else work)(*positional, **options)
        output.write(render(outcome, style), target)
    if command != "replicate" and style in ("csv", "latex"):
        for note in outcome.notes:
            print(f"Note: {note}", file=sys.stderr)


def _pooled(fit: Callable, formula: str, data: Any, pool: str, **options: Any) -> Any:
    if blanks := data[pool].isna().sum():
        raise DataError(f"{pool!r} is missing in {blanks:,} rows, so they belong to no copy.")
    return censjax.pool(fit(formula, copy, **options) for _, copy in data.groupby(pool, observed=True))


def _with_data(command: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the frame in place of the file and how to read it."""
    from censjax.cli.columns import needed_columns
    from censjax.inputs.formula.syntax import parse_formula

    if command == "compare":
        unsuited = "without cens()" if parse_formula(options["formula"]).has_marker else "with cens()"
        for name in options.keys() & MODELS[command].groups[unsuited]:
            raise OptionError(f"{flag(name)} applies only to a formula {unsuited}.")
    reading = {name: value for name, value in options.items() if name in FILE_OPTIONS}
    fitting = {name: value for name, value in options.items() if name not in (*FILE_OPTIONS, "file")}
    columns = partial(needed_columns, options["formula"], fitting)
    return fitting | {"data": censjax.read(options["file"], columns, **reading)}
