"""The part of a saved fit of `mle` that averages over hidden values."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from censjax.core.flexible.series import Sizes
from censjax.core.likelihood.assembler import Index, ParameterLayout
from censjax.core.likelihood.laws import LAWS, Law
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.scaling import Scaling
from censjax.errors import OptionError
from censjax.inputs.censored.conditioning import Conditioning
from censjax.inputs.censored.gathering import SortedRows
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.censored.sample import Sample
from censjax.inputs.censored.specification import Specification
from censjax.inputs.records import Record
from censjax.results.censored.flexible_means import FlexibleMeans
from censjax.results.censored.means import MeanModel
from censjax.results.predictions import Predicted, Wanted
from censjax.runtime.reduction import Reduction

_MOST_POINTS = 4096


@dataclass(frozen=True)
class PackedMeans:
    """A model of the means, with what a sample knows of taking rows to its internal units.

    Attributes:
        model, designs, shared: the sample's model, the columns of each design, and the constant columns.
        no_hidden: why a row that hides a regressor has no prediction, or None.
    """

    kind: ClassVar[str] = "means"

    regressors: CensoredRegressors
    means: MeanModel | FlexibleMeans
    model: Model
    designs: dict[str, tuple[str, ...]]
    shared: dict[str, np.ndarray]
    no_hidden: str | None

    @classmethod
    def of(
        cls, regressors: CensoredRegressors, sample: Sample, means: MeanModel | FlexibleMeans, no_hidden: str | None
    ) -> "PackedMeans":
        designs = {key: sample.names[key] for key in sample.everyone.designs}
        return cls(regressors, means, sample.model, designs, sample.shared, no_hidden)

    def predicted(self, data: Any, wanted: Wanted) -> Predicted:
        found = self.regressors.observations(data, wanted.outcome)
        if self.no_hidden and not found.complete.all():
            raise OptionError(f"The saved fit cannot predict a row that hides a regressor. {self.no_hidden}")
        rows = SortedRows(self.regressors.specification, found, self.model)
        return self.means.predicted(found, Reduction(rows.pack(self.designs, self.means.scaling, self.shared)), wanted)

    def record(self) -> Record:
        means = self.means
        own = _fields(means) | {"model": _model_record(means.model), "covariance": means.covariance()}
        own |= {"layout": (means.layout.indices, means.layout.wide), "scaling": means.scaling._asdict()}
        if isinstance(means, FlexibleMeans):
            own["conditionings"] = [_fields(part) for part in means.conditionings]
        rows = {"model": _model_record(self.model), "designs": self.designs, "shared": self.shared}
        return rows | {"no_hidden": self.no_hidden, "flexible": isinstance(means, FlexibleMeans), "means": own}

    @classmethod
    def restored(cls, record: Record, regressors: CensoredRegressors) -> "PackedMeans":
        own, specification = dict(record["means"]), regressors.specification
        (indices, wide), covariance = own["layout"], own["covariance"]
        own |= {"model": _restored_model(own["model"], specification), "covariance": covariance.copy}
        own |= {
            "layout": ParameterLayout(tuple(Index(*i) for i in indices), wide),
            "scaling": Scaling(**own["scaling"]),
        }
        if own["params"].shape != (own["layout"].size,) or not 0 < own.get("points", 1) <= _MOST_POINTS:
            raise ValueError("the parameters do not fit their model")
        if record["flexible"]:
            own["conditionings"] = tuple(
                Conditioning(**c | {"sizes": Sizes(*c["sizes"])}) for c in own["conditionings"]
            )
        means = FlexibleMeans(**own) if record["flexible"] else MeanModel(**own)
        model = _restored_model(record["model"], specification)
        return cls(regressors, means, model, record["designs"], record["shared"], record["no_hidden"])


def _fields(value: Any) -> Record:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _model_record(model: Model) -> Record:
    """The family and the basis are the specification's."""
    laws = {
        "law": model.law and (model.law.name, model.law.size),
        "error_law": (model.error_law.name, model.error_law.size),
    }
    return {name: value for name, value in _fields(model).items() if name not in ("family", "basis")} | laws


def _restored_model(record: Record, specification: Specification) -> Model:
    laws: Record = {name: record[name] and _law(*record[name]) for name in ("law", "error_law")}
    return Model(family=specification.family, basis=specification.shapes.basis, **record | laws)


def _law(name: str, size: int) -> Law:
    if name not in LAWS:
        raise OptionError(f"The fit has the law {name!r}, which is not among {', '.join(LAWS)}.")
    return type(LAWS[name])(size)
