"""The replications of a Monte Carlo run, and their tables."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from censjax.core.arrays import Array
from censjax.core.solve.newton import Status
from censjax.errors import check_choice
from censjax.report import text
from censjax.simulate.records import LEVELS, Records

_RESAMPLES = 100
_MOST_CAUSES = 10


@dataclass(frozen=True, repr=False, eq=False)
class MonteCarlo:
    """The results of `monte_carlo`. A `term` defaults to the first coefficient that is not the intercept."""

    truth: Mapping[str, float]
    seed: int
    _records: Records

    @property
    def reps(self) -> int:
        return len(next(iter(self._records.values()))["status"])

    def estimates(self, term: str | None = None) -> pd.DataFrame:
        """One row a replication and one column an estimator, with NaN where the fit failed."""
        return self._frame("estimates", term)

    def errors(self, term: str | None = None) -> pd.DataFrame:
        """The standard errors, laid out as `estimates`."""
        return self._frame("errors", term)

    def failures(self) -> pd.DataFrame:
        """The replication, estimator and cause of each fit that failed. If it raised, the cause is the exception."""
        rows = [
            (replication, name, _cause(record, replication))
            for name, record in self._records.items()
            for replication in np.flatnonzero(record["status"]).tolist()
        ]
        return pd.DataFrame(rows, columns=["replication", "estimator", "cause"])

    def table(self, term: str | None = None, baseline: str | None = None) -> pd.DataFrame:
        """One row an estimator, over the replications in which it converged.

        `mad` is the median absolute deviation from the truth, and `gain` is the variance of `baseline` (by
        default the last estimator) over this one's, minus 1. `coverage_95`, the median `length_95`, the
        share `bounded_95` and those ones' `mean_length_95` describe profile intervals if the estimator gives
        them, else those of its `conf_int`, and otherwise Wald intervals.
        A column that ends in `_mcse` is a Monte Carlo standard error, from resampling the replications.
        """
        baseline = baseline or list(self._records)[-1]
        check_choice("baseline", baseline, tuple(self._records))
        outcomes = {name: self._outcomes(name, self._place(term)) for name in self._records}

        def statistics(chosen: np.ndarray) -> dict[str, dict[str, float]]:
            rows = {name: _describe({k: v[chosen] for k, v in each.items()}) for name, each in outcomes.items()}
            with np.errstate(divide="ignore", invalid="ignore"):
                return {name: row | {"gain": (rows[baseline]["sd"] / row["sd"]) ** 2 - 1} for name, row in rows.items()}

        table, rng = pd.DataFrame(statistics(np.arange(self.reps))).T, np.random.default_rng(0)
        columns = list(table.columns)
        resampled = (statistics(rng.integers(self.reps, size=self.reps)).values() for _ in range(_RESAMPLES))
        draws = np.array([[[row.get(column, np.nan) for column in columns] for row in rows] for rows in resampled])
        with np.errstate(invalid="ignore"):
            noise = pd.DataFrame(draws.std(axis=0), table.index, table.columns).add_suffix("_mcse")
        counts = {name: self._counts(name, each) for name, each in outcomes.items()}
        return pd.concat([pd.DataFrame(counts).T, table, noise], axis=1)

    def summary(self, term: str | None = None) -> text.Summary:
        table, name = self.table(term), list(self.truth)[self._place(term)]
        cells = {
            column: table[column].map(str)
            if f"{column}_mcse" not in table
            else table[column].map(text.number) + " (" + table[f"{column}_mcse"].map(text.number) + ")"
            for column in table.columns
            if not column.endswith("_mcse")
        }
        causes = self.failures().groupby(["estimator", "cause"]).size().nlargest(_MOST_CAUSES).items()
        notes = [f"{count:,} fits of {estimator} failed: {cause.rstrip('.')}." for (estimator, cause), count in causes]
        title = f"Monte Carlo results for {name} = {self.truth[name]:g}, with their errors"
        return text.assemble(title, [text.table(pd.DataFrame(cells).T), text.notes(notes)])

    def __repr__(self) -> str:
        return self.summary()

    def _place(self, term: str | None) -> int:
        names = list(self.truth)
        term = term or next((name for name in names if name != "Intercept"), names[0])
        check_choice("term", term, tuple(names))
        return names.index(term)

    def _frame(self, field: str, term: str | None) -> pd.DataFrame:
        place = self._place(term)
        columns = {name: np.where(r["status"] == 0, r[field][:, place], np.nan) for name, r in self._records.items()}
        return pd.DataFrame(columns).rename_axis("replication")

    def _counts(self, name: str, outcomes: Mapping[str, np.ndarray]) -> dict[str, int]:
        failed = self._records[name]["status"] != 0
        without = np.any([np.isnan(values) for key, values in outcomes.items() if key.startswith("coverage")], axis=0)
        return {"reps": self.reps, "failed": int(failed.sum()), "no_interval": int((without & ~failed).sum())}

    def _outcomes(self, name: str, place: int) -> dict[str, np.ndarray]:
        """What happened in each replication, with NaN where there is nothing to report."""
        record, truth = self._records[name], list(self.truth.values())[place]
        miss, errors = record["estimates"][:, place] - truth, record["errors"][:, place]
        example = np.argmax(record["status"] == 0)
        profiled = np.flatnonzero(record["coefficients"][example] == place if "pieces" in record else False)
        outcomes = {"miss": miss}
        for slot, level in enumerate(record["levels"][example] if len(profiled) else LEVELS):
            label, margin = f"{100 * level:g}", special.stdtrit(record.get("df", np.inf), (1 + level) / 2) * errors
            pieces: Array = np.stack([miss - margin, miss + margin], axis=-1)[:, None]
            if len(profiled):
                pieces = record["pieces"][:, profiled[0], slot] - truth
            elif "intervals" in record:
                pieces = record["intervals"][:, place, slot, None] - truth
            low, high = pieces[..., 0], pieces[..., 1]
            found: Array = np.where(np.isnan(pieces[:, pieces.shape[1] // 2]).any(axis=1), np.nan, 1.0)
            length: Array = np.nansum(high - low, axis=1)
            bounded: Array = np.isfinite(length)
            outcomes[f"coverage_{label}"] = found * ((low <= 0) & (high >= 0)).any(axis=1)
            outcomes[f"length_{label}"] = found * length
            outcomes[f"mean_length_{label}"] = np.where(bounded, found * length, np.nan)
            outcomes[f"bounded_{label}"] = found * bounded
            if len(profiled):
                outcomes[f"wald_coverage_{label}"] = 1.0 * (np.abs(miss) <= margin)
        return {key: np.where(record["status"] == 0, values, np.nan) for key, values in outcomes.items()}


def _cause(record: Mapping[str, np.ndarray], replication: int) -> str:
    status = Status(record["status"][replication])
    return str(record["message"][replication]) if status is Status.RAISED else status.name.lower()


def _describe(outcomes: Mapping[str, np.ndarray]) -> dict[str, float]:
    def present(values: np.ndarray) -> np.ndarray:
        values = values[~np.isnan(values)]
        return values if len(values) > 1 else np.append(values, values if len(values) else [np.nan] * 2)

    miss = present(outcomes["miss"])
    row = {
        "mean_bias": miss.mean(),
        "median_bias": np.median(miss),
        "sd": miss.std(ddof=1),
        "mad": np.median(abs(miss)),
        "gain": np.nan,
    }
    for key in list(outcomes)[1:]:
        row[key] = np.median(present(outcomes[key])) if key.startswith("length") else present(outcomes[key]).mean()
    return row
