"""Maximum likelihood for a user's own per-row log-likelihood, from a frame."""

from typing import Any, Unpack

import numpy as np

from censjax.core.arrays import to_numpy
from censjax.core.inference.sandwich import meat
from censjax.core.likelihood.own import OwnLikelihood
from censjax.core.sel.neighbours import padded_size
from censjax.core.solve.solvers import Solver
from censjax.errors import DataError, OptionError
from censjax.estimators.convergence import require_convergence
from censjax.inputs.formula.design import require_moderate
from censjax.inputs.moments.function_model import Parameters, RowCallable, TracedFunction
from censjax.inputs.options import FitOptions, read_options
from censjax.results.result import Coefficients, Result
from censjax.results.surface import HostObjective, Surface
from censjax.runtime.own_likelihood import maximise_own
from censjax.runtime.progress import fitting


def likelihood(
    loglik: RowCallable,
    data: Any,
    *,
    start: Any,
    solver: Solver = "newton",
    allow_unconverged: bool = False,
    **shared: Unpack[FitOptions],
) -> Result:
    """Maximise your own likelihood. Rows with a missing value in a column that it reads are dropped.

    Args:
        loglik: a JAX function of the parameters and a dict of one row's values, which returns a scalar.
        start: a dict or other pytree of starting values.
        solver, allow_unconverged, shared: as in `mle`.
    """
    options, missing_codes = read_options(likelihood, shared)
    if shared.get("offset") is not None:
        raise OptionError("offset= belongs to a formula. Add the offset inside your function.")
    table = options.table(data, missing_codes)
    with fitting():
        parameters = Parameters.of(start)
        function = TracedFunction.of(loglik, parameters, table)
        if function.size != 1 or not function.columns:
            raise OptionError("The log-likelihood must read its row and return one number.")
        raw, mask = {name: table.numbers(name) for name in function.columns}, options.mask(table)
        mask.drop_missing(raw)
        options.drop_unusable(table, mask)
        survey, rows, size = options.read(table, mask), mask.count, len(parameters.names)
        if rows <= size:
            raise DataError(f"There are too few rows: {rows}, for {size} parameters.")

        # Padding lets samples of a similar size share compiled code.
        padding = (0, padded_size(rows) - rows)
        require_moderate(kept := mask.select_all(raw))
        columns = {name: np.pad(column, padding, mode="edge") for name, column in kept.items()}
        model = OwnLikelihood(function, (), columns, np.pad(survey.weights, padding), np.ones(size))
        with function.blamed_if_not_smooth():
            model, solution, scores = maximise_own(model, parameters.flat, solver)
            notes = require_convergence(solution, allow_unconverged)

    surface = Surface.around(HostObjective(to_numpy(model)), solution, np.zeros(size), np.diag(model.scale))
    influence = surface.jacobian @ surface.bread @ scores[:, :rows]
    sandwich = meat([(influence, slice(None))], survey.clusters) * survey.inflation(rows)
    covariance = sandwich if survey.is_sandwich else surface.hessian_covariance
    if solution.converged:
        function.require_no_jumps(kept, surface.coefficients, np.sqrt(np.diag(covariance)), True)
    return Result(
        title="Maximum likelihood",
        outcome="likelihood function",
        llf=float(solution.derivatives.value),
        converged=bool(solution.converged),
        rows=mask.account({"complete": rows}),
        notes=survey.notes + notes,
        _coefficients=Coefficients(parameters.names, surface.coefficients, covariance),
        _survey=survey,
        _surface=surface,
        _influence=influence,
    )._replicated()
