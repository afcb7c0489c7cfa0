"""Reads a survey's replicate weights, and the rule that turns their estimates into a variance."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from censjax.core.inference.sandwich import Replicates
from censjax.errors import DataError, OptionError, check_choice
from censjax.inputs.limits import check_memory
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table
from censjax.inputs.units import Units

KINDS = {"bootstrap": "bootstrap", "jackknife": "jackknife", "brr": "BRR", "sdr": "successive-difference"}

# A direction of the replicates with less than this share of the largest one's variance is rounding, as in R's survey.
_ROUNDING = 1e-10
# So many rows tell replicates that hold the sampling weights from those that do not.
_TELLING_ROWS = 50


class ReplicateOptions(NamedTuple):
    """`replicate_weights`, `replicate_type`, `fay` and `replicate_scale`, as `FitOptions` describes them."""

    columns: Any
    kind: str | None
    fay: float | None
    scale: Any

    def units(self, table: Table, mask: RowMask, weights: np.ndarray) -> Units:
        """Those of the kept rows, whose sampling `weights` (n,) have a mean of 1."""
        products = replicate_columns(self.columns, table.names)
        scales, count = self._scales(len(products)), len(products)
        check_memory(mask.count, count)
        values = np.empty((count, mask.count))
        for row, names in zip(values, products, strict=True):
            row[:] = mask.select(table.numbers(names[0], measured=False))
            for name in names[1:]:
                row *= mask.select(table.numbers(name, measured=False))
        if not np.isfinite(totals := values.sum(axis=1)).all():
            # Surveys leave a blank where a row is not in a replicate.
            values[np.isnan(values)] = 0.0
            totals = values.sum(axis=1)
        for place in np.flatnonzero(~np.isfinite(totals) | (totals < 0))[:1]:
            raise DataError(f"The replicate weights {':'.join(products[place])!r} add up to {totals[place]:g}.")
        _require_full_weights(values.sum(axis=0), weights)
        # No estimate depends on a replicate's scale. One in which the fit has no row says nothing, and moves nothing.
        values *= np.divide(mask.count, totals, out=np.zeros(count), where=totals > 0)[:, None]
        values /= weights
        sizes = np.linalg.eigvalsh(values @ values.T if count <= mask.count else values.T @ values)
        if (df := int((sizes > _ROUNDING * sizes[-1]).sum()) - 1) < 1:
            raise DataError("The replicate weights are all alike in these rows, so no standard error can be estimated.")
        values -= (totals > 0)[:, None]
        rows, centred = np.arange(mask.count), np.asarray(self.kind == "bootstrap")
        words = " ".join(filter(None, [f"{count:,}", KINDS.get(self.kind or ""), "replicate weights"]))
        words += f", with Fay's factor {self.fay:g}" if self.fay else ""
        notes = [
            f"{empty} of the replicates give the fit's rows no weight." for empty in [(totals == 0).sum()] if empty
        ]
        return Units(
            Replicates(rows, 0 * rows, values, scales, centred), df, f"{words}; t with {df:,} df", tuple(notes)
        )

    def _scales(self, count: int) -> np.ndarray:
        if self.kind is None and self.scale is None:
            raise OptionError(
                f"replicate_weights= needs replicate_type=, which is one of {', '.join(map(repr, KINDS))}, or "
                "replicate_scale=. The survey's documentation says which."
            )
        check_choice("replicate_type", self.kind or "brr", tuple(KINDS))
        if self.fay is not None and (self.kind != "brr" or self.scale is not None):
            raise OptionError('fay= goes with replicate_type="brr", and not with replicate_scale=.')
        if not (isinstance(fay := self.fay or 0.0, Real) and 0 <= float(fay) < 1):
            raise OptionError(f"fay must be at least 0 and below 1, such as 0.5, not {self.fay!r}.")
        usual = {"bootstrap": 1 / (count - 1), "jackknife": 1 - 1 / count, "sdr": 4 / count}
        usual["brr"] = 1 / count / (1 - float(fay)) ** 2
        scales = np.asarray(usual[str(self.kind)] if self.scale is None else self.scale)
        fits = scales.dtype.kind in "fiu" and scales.shape in ((), (count,))
        if not (fits and np.isfinite(scales).all() and scales.min() >= 0 and scales.any()):
            raise OptionError(f"replicate_scale must be one positive number, or one for each of {count} replicates.")
        return np.broadcast_to(1.0 * scales, count)


def replicate_columns(given: Any, names: Sequence[str]) -> list[tuple[str, ...]]:
    """For each replicate, the columns whose product is its weight. In a pattern, * stands for its number."""
    if isinstance(given, str):
        parts = [_numbered(pattern.strip(), names) for pattern in given.split(":")]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise DataError(f"The parts of replicate_weights={given!r} do not have the same numbers.")
        products = [tuple(part[number] for part in parts) for number in sorted(parts[0])]
    else:
        if np.ndim(given) != 1 or not all(isinstance(name, str) for name in given):
            raise OptionError('replicate_weights must be a pattern such as "repwt*", or a list of column names.')
        products = [(name,) for name in given]
    if len(set(products)) < max(len(products), 2):
        raise OptionError("replicate_weights must name at least two columns, and each only once.")
    return products


def _numbered(pattern: str, names: Sequence[str]) -> dict[int, str]:
    if pattern.count("*") != 1:
        raise OptionError(f'A pattern of replicate weights has one * for their number, as in "repwt*": {pattern!r}.')
    matcher = re.compile("([0-9]+)".join(map(re.escape, pattern.split("*"))))
    matches = list(filter(None, map(matcher.fullmatch, names)))
    if len(found := {int(match[1]): match[0] for match in matches}) != max(len(matches), 1):
        fault = "Two columns have the same number in" if matches else "No column matches"
        raise DataError(f"{fault} the pattern {pattern!r}, in which * stands for a replicate's number.")
    return found


def _require_full_weights(sums: np.ndarray, weights: np.ndarray) -> None:
    """On average the replicates give back the sampling weights, unless they are only factors on those."""
    means = sums / (sums.mean() or 1.0)
    if len(weights) >= _TELLING_ROWS and weights.var() > 1e-4 and 4 * means.var() < (means - weights).var():
        raise DataError(
            "The replicate weights do not follow the sampling weights. If they are factors, multiply each of them by "
            "the sampling weight."
        )
