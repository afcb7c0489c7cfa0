"""A fit as a file: JSON with a format number, and with no code and no rows of data.

Every later release must read every format. tests/data/saved holds files of each, with what they gave when written.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from censjax.errors import DataError, OptionError
from censjax.inputs.records import Record, dumps, loads
from censjax.inputs.rows import Censored, Missing, RowAccount
from censjax.results.coefficients import Coefficients
from censjax.results.estimate import Estimate, Inference
from censjax.results.predictions import Predicted, Wanted
from censjax.runtime.files import replacing
from censjax.version import __version__

FORMAT = 1

_NAME = "censjax fit"
_FATES = {"censored": Censored, "missing": Missing, "": str}
_PROPERTIES = ("cov_type", "regressor", "weak_instruments", "copies")

Parts = Mapping[str, Any]
"""A fit's `inference`, `regressors` and `means`, where it has them. Each has a `kind`, `record` and `restored`."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SavedResult(Estimate):
    """A fit that `load` has read. It has the members of `Estimate`, and the fit's plain attributes such as `dist`.

    Whatever needs the fitted rows or a refit is absent. So `predict` and `residuals` need `data`.
    """

    _record: Record
    _text: str
    _parts: Parts

    @classmethod
    def read(cls, text: str, kinds: Iterable[Any]) -> "SavedResult":
        """`kinds` are the classes that its parts may have."""
        record, classes, parts = loads(text), {kind.kind: kind for kind in kinds}, dict[str, Any]()
        if not isinstance(record, dict) or record.get("file") != _NAME:
            raise DataError("It was not written by a fit's save().")
        if record["format"] not in range(1, FORMAT + 1):
            raise DataError(f"It has format {record['format']}, from censjax {record['censjax']}. Upgrade censjax.")
        for role, (kind, part) in record["parts"].items():
            parts[role] = classes[kind].restored(part, *[parts["regressors"]] if role == "means" else [])
        accounts = (tuple((_FATES[kind](fate), n) for fate, kind, n in part) for part in record["rows"])
        head = {name: record[name] for name in ("title", "outcome", "llf", "converged")}
        own: Record = {"_coefficients": Coefficients.restored(record["coefficients"]), "_record": record, "_text": text}
        return cls(**head, rows=RowAccount(*accounts), notes=tuple(record["notes"]), _parts=parts, **own)

    @property
    def df_inference(self) -> int | None:
        return self._record["df"]

    @property
    def equations(self) -> dict[str, pd.DataFrame]:
        """The other equations that the fit's summary shows, as `tidy` lays them out."""
        parts = self._record["equations"].items()
        return {name: Coefficients.restored(part).tidy(0.05, self.df_inference) for name, part in parts}

    def facts(self) -> dict[str, str]:
        return dict(self._record["facts"])

    def table_facts(self) -> dict[str, str]:
        return dict(self._record["table_facts"])

    def save(self, path: str | PathLike) -> None:
        """Write the file again, as it was."""
        write(self._text, path)

    def __getattr__(self, name: str) -> Any:
        attributes = {} if name.startswith("_") else self._record["attributes"]
        if name not in attributes:
            raise AttributeError(f"A loaded fit has no {name!r}. For what needs the rows, fit the model again.")
        return attributes[name]

    @property
    def _inference(self) -> Inference | None:
        return self._parts.get("inference")

    @property
    def _regressors(self) -> Any:
        return self._parts.get("regressors")

    def _formula(self, purpose: str) -> Any:
        if self._regressors is None:
            raise OptionError(f"{purpose} needs the fit's formula, and it was saved without one.")
        return self._regressors

    def _predicted(self, data: Any, wanted: Wanted) -> Predicted:
        if wanted.outcome and not self._record.get("plain_residuals", True):
            raise OptionError("This model's residuals are not its outcome less its prediction, and are not saved.")
        means = self._parts.get("means")
        return means.predicted(data, wanted) if means else super()._predicted(data, wanted)

    def _error_variance(self) -> float:
        return self._record["error_variance"] or super()._error_variance()

    def _sections(self, alpha: float) -> list[str]:
        """They stay as they were printed, with 95% intervals."""
        return list(self._record["sections"])


def as_text(fit: Estimate, parts: Parts, equations: Mapping[str, Coefficients], error_variance: float | None) -> str:
    def fates(counts: Mapping[str, int]) -> list[list[Any]]:
        return [
            [fate, next(k for k, kind in _FATES.items() if isinstance(fate, kind)), n] for fate, n in counts.items()
        ]

    shared = {field.name for field in fields(Estimate)}
    names = [field.name for field in fields(fit) if field.name not in shared and not field.name.startswith("_")]
    return dumps(
        {
            "file": _NAME,
            "format": FORMAT,
            "censjax": __version__,
            **{name: getattr(fit, name) for name in ("title", "outcome", "llf", "converged")},
            "notes": list(fit.notes),
            "coefficients": fit._coefficients.record(),
            "df": fit.df_inference,
            "rows": [fates(fit.rows.used), fates(fit.rows.dropped)],
            "facts": fit.facts(),
            "table_facts": fit.table_facts(),
            "sections": fit._sections(0.05),
            "equations": {name: part.record() for name, part in equations.items()},
            "attributes": {name: getattr(fit, name) for name in (*names, *_PROPERTIES) if hasattr(fit, name)},
            "error_variance": error_variance,
            "plain_residuals": getattr(fit, "_has_plain_residuals", True),
            "parts": {role: [part.kind, part.record()] for role, part in parts.items()},
        }
    )


def require_same(what: str, fit: Estimate, saved: Estimate, numbers: Callable[[Any], Any]) -> None:
    """The file is tried before it is written, so that no kind of fit can be saved wrongly."""
    expected, found = (np.asarray(numbers(own), dtype=float) for own in (fit, saved))
    scale = np.abs(np.nan_to_num(expected, posinf=0.0, neginf=0.0)).max(axis=0, initial=0.0)
    if expected.shape != found.shape or not np.allclose(found, expected, 1e-6, 1e-9 * scale, equal_nan=True):
        raise OptionError(f"A file would not give the same {what} as this {type(fit).__name__}.")


def write(text: str, path: str | PathLike) -> None:
    try:
        with replacing(Path(path).expanduser().resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from error
