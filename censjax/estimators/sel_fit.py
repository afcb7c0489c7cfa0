"""Sets up and solves SEL for a model that has been read, with the Python driver."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from censjax.core.arrays import on_accelerator, to_numpy
from censjax.core.devices import check_devices
from censjax.core.missing import Missing
from censjax.core.neighbours import padded_size
from censjax.core.newton import Solution
from censjax.core.sel_problem import LinearMoments, RowMoments, SELProblem, linearise, unsorted_moments
from censjax.core.solvers import Solver, check_solver
from censjax.errors import DataError, IdentificationError
from censjax.estimators.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.inputs.bandwidths import Arrangement, Smoothing, build_neighbourhoods
from censjax.inputs.conditioning import whitened
from censjax.inputs.function_model import FunctionModel
from censjax.inputs.linear_model import LinearModel
from censjax.inputs.moment_data import MomentData
from censjax.inputs.sizing import Sizing


@dataclass(frozen=True)
class SolvedSEL:
    """A solution in internal parameters θ, whose coefficients are `offset + jacobian @ θ`."""

    problem: SELProblem
    solution: Solution
    offset: np.ndarray
    jacobian: np.ndarray
    arrangement: Arrangement
    nuisance: Nuisance | None


@dataclass(frozen=True)
class Engine:
    """The options that say where, and by which solver, the maximum is found."""

    solver: Solver
    devices: str | None

    def __post_init__(self) -> None:
        check_solver(self.solver)
        check_devices(self.devices)

    def place(self, problem: SELProblem) -> SELProblem:
        return jax.device_put(problem._replace(near=replace(problem.near, devices=self.devices)))

    def solve(self, problem: SELProblem, start: np.ndarray) -> Solution:
        solve = _solve_on_device if on_accelerator() else SELProblem.solve
        return to_numpy(solve(problem, start, solver=self.solver))


_solve_on_device = jax.jit(SELProblem.solve, static_argnames="solver")


def solve_linear(
    model: LinearModel, data: MomentData, smoothing: Smoothing, options: NuisanceOptions, engine: Engine
) -> SolvedSEL:
    _check_order(data, 1, len(model.regressors))
    columns, nuisance = model.internal_columns(), None
    if data.incomplete:
        nuisance = estimate_nuisance(data, options, np.array(model.incomplete))
        # ρ is linear in g, so the columns are transformed once for every θ.
        columns = nuisance.missing.transform(columns)
    sizing = Sizing(data.survey.weights, data.observed, 1, len(model.regressors), _features(model, data, columns))
    arrangement = build_neighbourhoods(data.given, smoothing, sizing)
    columns = arrangement.near.arrange(columns)
    problem = engine.place(SELProblem(LinearMoments(columns[0], columns[1:]), arrangement.near))
    del columns
    solution = engine.solve(problem, problem.pilot(np.zeros(len(model.regressors))))
    return SolvedSEL(problem, solution, model.offset, model.jacobian, arrangement, nuisance)


def solve_function(
    model: FunctionModel, data: MomentData, smoothing: Smoothing, options: NuisanceOptions, engine: Engine
) -> SolvedSEL:
    start, count = model.parameters.flat, len(data.observed)
    _check_order(data, model.moment.size, len(start))
    sizing = Sizing(data.survey.weights, data.observed, model.moment.size, len(start), np.empty((0, count)))
    arrangement = build_neighbourhoods(data.given, smoothing, sizing)
    near, zeros, nuisance = arrangement.near, np.zeros(len(start)), None

    # Padding lets samples of a similar size share compiled code. Smoothers need the true size.
    padding = (0, 0 if data.incomplete else padded_size(count) - count)
    columns = {name: np.pad(column, padding, mode="edge") for name, column in model.columns.items()}
    complete_cases = Missing(1.0 * data.observed, np.ones(count), None) if data.incomplete else None
    moments = RowMoments(model.moment, (), columns, near.order, complete_cases, start, np.eye(len(start)))
    if not np.isfinite(at_start := np.asarray(unsorted_moments(moments, zeros))[:, :count]).all():
        rows = (~np.isfinite(at_start).all(axis=0) & data.observed).sum()
        raise DataError(f"The moment is infinite or undefined in {rows:,} rows at the starting values.")

    problem = engine.place(SELProblem(moments, near))
    pilot = problem.pilot(zeros)
    if data.incomplete:
        nuisance = estimate_nuisance(data, options, np.asarray(unsorted_moments(moments, pilot)))
        moments = replace(moments, missing=nuisance.missing)
        problem = engine.place(SELProblem(moments, near))
        pilot = problem.pilot(pilot)
    if arrangement.adapts:
        sizes = np.abs(near.restore(np.asarray(linearise(problem.moments, pilot)[0]), count))
        arrangement = build_neighbourhoods(data.given, smoothing, replace(sizing, features=sizes))
        problem = engine.place(SELProblem(replace(moments, order=arrangement.near.order), arrangement.near))
        pilot = problem.pilot(pilot)
    problem = problem.centred_at(pilot)
    assert isinstance(problem.moments, RowMoments)
    offset, jacobian = to_numpy((problem.moments.origin, problem.moments.basis))
    return SolvedSEL(problem, engine.solve(problem, zeros), offset, jacobian, arrangement, nuisance)


def _features(model: LinearModel, data: MomentData, columns: np.ndarray) -> np.ndarray:
    """The size of the residuals of two-stage least squares, and what its first stage leaves unexplained."""
    if len(data.given.terms) < 2:
        return columns[:0]
    instruments = whitened(
        np.array([(column - column.mean()) / (column.std() or 1.0) for column in data.given.terms.values()])
    )
    centred = columns - columns.mean(axis=1, keepdims=True)
    loadings = np.column_stack([columns.mean(axis=1), centred @ instruments.T / len(data.observed)])
    slopes = np.linalg.lstsq(loadings[1:].T, loadings[0])[0]
    endogenous = np.linalg.inv(model.jacobian).T[[list(model.regressors).index(name) for name in model.endogenous]]
    unexplained = endogenous @ centred[1:] - endogenous @ loadings[1:, 1:] @ instruments
    return np.vstack([np.abs(columns[0] - slopes @ columns[1:]), unexplained])


def _check_order(data: MomentData, moments: int, parameters: int) -> None:
    given = data.given
    if not given.continuous and (restrictions := (given.cells.max() + 1) * moments) < parameters:
        raise IdentificationError(
            f"{parameters} coefficients are not identified by {restrictions} restrictions: the conditioning "
            f"variables ({', '.join(given.variables) or 'none'}) take too few values. Add an instrument."
        )
