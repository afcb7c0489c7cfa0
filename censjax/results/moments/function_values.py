"""Predictions and residuals of a fit whose moment is a user's function."""

from typing import Any

import jax
import numpy as np

from censjax.core.likelihood.recorded import Recorded
from censjax.errors import OptionError
from censjax.inputs.moments.function_model import FunctionModel, RowCallable, TracedFunction
from censjax.inputs.rows import RowMask
from censjax.inputs.table import Table
from censjax.results.moments.state import SELState
from censjax.results.predictions import NO_NOISE, Predicted, Wanted
from censjax.runtime.forks import computing


def function_values(state: SELState, data: Any, wanted: Wanted, prediction: RowCallable | None) -> Predicted:
    """Those of `prediction`. Without one, the outcome is 0 and the mean is minus the moment, which is the residual."""
    model, survey = state.model, state.data.survey
    assert isinstance(model, FunctionModel)
    if wanted.noise:
        raise OptionError(NO_NOISE)
    table = Table(model.columns) if data is None else Table(data, model.missing_codes, new=True)
    with computing():
        function = model.moment if prediction is None else TracedFunction.of(prediction, model.parameters, table)
        if function.size != 1 or not function.columns:
            whose = "moment function, to be a residual," if prediction is None else "prediction"
            raise OptionError(f"The {whose} must read its row and return one number.")
        raw, mask = {name: table.numbers(name) for name in function.columns}, RowMask(table.rows)
        mask.drop_missing(raw)
        sign = -1.0 if prediction is None else 1.0
        both = jax.vmap(jax.value_and_grad(lambda flat, row: sign * function(flat, row)[0]), in_axes=(None, 0))
        means, slopes = map(np.asarray, jax.jit(both)(state.surface.coefficients, mask.select_all(raw)))
    kept, labels = (survey.placed(mask.keep), survey.labels) if data is None else (mask.keep, table.index)
    return Predicted(kept, labels, means, Recorded.of(np.zeros(mask.count)), slopes)
