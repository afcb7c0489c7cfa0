"""Sets up and solves SEL for a model that has been read, with the Python driver."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from censjax.core.arrays import on_accelerator, to_numpy
from censjax.core.sel.missing import Missing
from censjax.core.sel.neighbours import padded_size
from censjax.core.sel.problem import LinearMoments, RowMoments, SELProblem, linearise, unsorted_moments
from censjax.core.solve.newton import Solution
from censjax.core.solve.solvers import Solver, check_solver
from censjax.errors import DataError, IdentificationError
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.inputs.moments.bandwidths import Arrangement, Smoothing, build_neighbourhoods
from censjax.inputs.moments.conditioning import whitened
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.sizing import Sizing, design_effect
from censjax.runtime.devices import check_devices

_FEW_PARAMETERS = 16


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
    sizing = _sizing(data, 1, len(model.regressors))
    columns, nuisance = model.internal_columns(), None
    if data.incomplete:
        nuisance = estimate_nuisance(data, options, np.array(model.incomplete))
        # ρ is linear in g, so the columns are transformed once for every θ.
        columns = nuisance.missing.transform(columns)

    def solve(arrangement: Arrangement) -> SolvedSEL:
        moments = LinearMoments(arrangement.near.arrange(columns[0]), arrangement.near.arrange(columns[1:]))
        problem = engine.place(SELProblem(moments, arrangement.near))
        solution = engine.solve(problem, problem.pilot(np.zeros(len(model.regressors))))
        return SolvedSEL(problem, solution, model.offset, model.jacobian, arrangement, nuisance)

    sizing = sizing if smoothing.is_fixed else _with_two_stage_residuals(sizing, model, data, columns)
    return _widening(solve, build_neighbourhoods(data.given, smoothing, sizing), data, smoothing, sizing)


def solve_function(
    model: FunctionModel, data: MomentData, smoothing: Smoothing, options: NuisanceOptions, engine: Engine
) -> SolvedSEL:
    start, count = model.parameters.flat, len(data.observed)
    sizing = _sizing(data, model.moment.size, len(start))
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

    if len(start) > _FEW_PARAMETERS and np.isfinite(linearise(replace(moments, reverse=True), zeros)[1]).all():
        moments = replace(moments, reverse=True)
    problem = engine.place(SELProblem(moments, near))
    pilot = problem.pilot(zeros)
    if data.incomplete:
        nuisance = estimate_nuisance(data, options, np.asarray(unsorted_moments(moments, pilot)))
        moments = replace(moments, missing=nuisance.missing)
        problem = engine.place(SELProblem(moments, near))
        pilot = problem.pilot(pilot)

    def solve(chosen: Arrangement) -> SolvedSEL:
        problem = engine.place(SELProblem(replace(moments, order=chosen.near.order), chosen.near))
        problem = problem.centred_at(pilot if chosen is arrangement else problem.pilot(pilot))
        assert isinstance(problem.moments, RowMoments)
        offset, jacobian = to_numpy((problem.moments.origin, problem.moments.basis))
        return SolvedSEL(problem, engine.solve(problem, zeros), offset, jacobian, chosen, nuisance)

    sizing = replace(sizing, residuals=near.restore(np.asarray(linearise(problem.moments, pilot)[0]), count))
    stale = not smoothing.is_fixed and (arrangement.adapts or sizing.skew_effect > 1)
    return _widening(
        solve, build_neighbourhoods(data.given, smoothing, sizing) if stale else arrangement, data, smoothing, sizing
    )


def _widening(
    solve: Callable[[Arrangement], SolvedSEL],
    first: Arrangement,
    data: MomentData,
    smoothing: Smoothing,
    sizing: Sizing,
) -> SolvedSEL:
    """If automatic neighbourhoods fail, as when an outcome is constant in one of them, try the widest ones."""
    solved = solve(first)
    if solved.solution.converged or smoothing.is_fixed or smoothing.kernel not in (None, "gaussian"):
        return solved
    wider = solve(build_neighbourhoods(data.given, smoothing, replace(sizing, cautious=True)))
    return wider if wider.solution.converged else solved


def _with_two_stage_residuals(sizing: Sizing, model: LinearModel, data: MomentData, columns: np.ndarray) -> Sizing:
    # With the controls first, the last axes are what the excluded instruments add to them.
    terms = sorted(data.given.terms.items(), key=lambda term: term[0] not in model.regressors)
    standard = [(column - column.mean()) / (column.std() or 1.0) for _, column in terms]
    instruments = whitened(np.array(standard).reshape(-1, len(data.observed)))
    loadings = np.column_stack([columns.mean(axis=1), columns @ instruments.T / len(data.observed)])
    slopes = np.linalg.lstsq(loadings[1:].T, loadings[0])[0]
    sizing = replace(sizing, residuals=(np.r_[1.0, -slopes] @ columns)[None])
    if len(terms) < 2:
        return sizing
    endogenous = np.linalg.inv(model.jacobian).T[[list(model.regressors).index(name) for name in model.endogenous]]
    stage = endogenous @ loadings[1:, 1:]
    added = slice(len(instruments) - len(model.instruments.keys() - model.regressors.keys()), None)
    unexplained = endogenous @ columns[1:] - stage @ instruments
    return replace(sizing, first_stage=stage[:, added] @ instruments[added], unexplained=unexplained)


def _sizing(data: MomentData, moments: int, parameters: int) -> Sizing:
    given = data.given
    if not given.continuous and (restrictions := (given.cells.max() + 1) * moments) < parameters:
        raise IdentificationError(
            f"{parameters} coefficients are not identified by {restrictions} restrictions: the conditioning "
            f"variables ({', '.join(given.variables) or 'none'}) take too few values. Add an instrument."
        )
    effect = design_effect(given.terms.values(), data.survey.clusters)
    return Sizing(data.survey.weights, data.observed, moments, parameters, effect)
