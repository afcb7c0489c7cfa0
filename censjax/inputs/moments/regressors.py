"""The regressors of a fitted linear moment model, for any rows or at any values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from censjax.core.likelihood.recorded import Recorded
from censjax.inputs.formula.design import NamedColumns, join
from censjax.inputs.formula.encoder import Encoder
from censjax.inputs.formula.saved import encoder_record, require_plain, restored_encoder
from censjax.inputs.formula.syntax import Formula, parse_formula
from censjax.inputs.records import Record
from censjax.inputs.regressors import Detached, EncodedRows, Typical, plain_codes
from censjax.inputs.rows import RowMask
from censjax.inputs.survey import Survey
from censjax.inputs.table import Column, MissingCodes, Table


@dataclass(frozen=True)
class LinearRegressors:
    """`fitted` holds the fit's raw columns, and the design that says which of the data's rows they are."""

    kind: ClassVar[str] = "linear formula"

    text: str
    encoder: Encoder
    missing_codes: MissingCodes
    fitted: tuple[Mapping[str, Column], Survey] | None
    detached: Detached | None = None

    def __post_init__(self) -> None:
        if self.fitted:
            # Reading them tells the encoder which columns are labels, even if new rows hold only digits there.
            self.encoder.read(self.formula.regressors, Table(self.fitted[0]), None)

    def without_rows(self) -> "LinearRegressors":
        return replace(self, fitted=None, detached=self.detached or Detached(self.typical, {}))

    def record(self) -> Record:
        require_plain([self.formula])
        own = {"formula": self.text, "missing_codes": plain_codes(self.missing_codes)}
        return own | {"encoder": encoder_record(self.encoder), "typical": self.typical.record()}

    @classmethod
    def restored(cls, record: Record) -> "LinearRegressors":
        require_plain([parse_formula(record["formula"])])
        detached = Detached(Typical.restored(record["typical"]), record["encoder"]["constants"])
        return cls(record["formula"], restored_encoder(record["encoder"]), record["missing_codes"], None, detached)

    @property
    def formula(self) -> Formula:
        return parse_formula(self.text)

    @cached_property
    def typical(self) -> Typical:
        if self.detached:
            return self.detached.typical
        assert self.fitted is not None
        formula, table = self.formula, Table(self.fitted[0])
        inside, outside = (self.encoder.read(terms, table, None) for terms in (formula.endogenous, formula.exogenous))
        return Typical.of(formula.regressors, self.fitted[0], {}, (name for name in inside if name not in outside))

    def table(self, data: Any) -> Table:
        codes = self.missing_codes
        return self.detached.table(data, codes) if self.detached else Table(data, codes, new=True)

    def encode(self, data: Any, outcome: bool) -> EncodedRows:
        fitted = self.fitted if data is None else None
        table = Table(fitted[0]) if fitted else self.table(data)
        mask, formula = RowMask(table.rows), self.formula
        columns = mask.select_all(self.encoder.read([*formula.regressors, *[formula.outcome] * outcome], table, mask))
        y = Recorded.of(self.encoder.outcome(formula.outcome, columns, mask.count)[1]) if outcome else None
        kept, labels = (fitted[1].placed(mask.keep), fitted[1].labels) if fitted else (mask.keep, table.index)
        return EncodedRows(kept, labels, self.design(columns, mask.count), np.ones(mask.count, dtype=bool), y)

    def design(self, columns: Mapping[str, Column], rows: int) -> NamedColumns:
        columns = {**(self.detached.columns(rows) if self.detached else {}), **columns}
        return join(self.encoder.design(self.formula.regressors, columns, rows).values())
