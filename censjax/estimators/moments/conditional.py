"""Sets up and solves SEL on the full conditional restriction, with the Python driver."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import jax
import numpy as np

from censjax.core.arrays import on_accelerator, to_numpy
from censjax.core.sel.divergences import TITLES
from censjax.core.sel.missing import Missing
from censjax.core.sel.neighbours import Neighbourhoods, padded_size
from censjax.core.sel.problem import LinearMoments, RowMoments, SELProblem, linearise, unsorted_moments
from censjax.core.solve.linear import whitener
from censjax.core.solve.newton import Solution
from censjax.core.solve.solvers import Solver, check_solver
from censjax.errors import DataError, IdentificationError, check_choice
from censjax.estimators.moments.curves import Curves
from censjax.estimators.moments.nuisance import Nuisance, NuisanceOptions, estimate_nuisance
from censjax.inputs.limits import check_memory
from censjax.inputs.moments.bandwidths import Arrangement, Smoothing, build_neighbourhoods
from censjax.inputs.moments.basis import orthonormal
from censjax.inputs.moments.conditioning import bounded
from censjax.inputs.moments.data import MomentData
from censjax.inputs.moments.function_model import FunctionModel
from censjax.inputs.moments.linear_model import LinearModel
from censjax.inputs.moments.sizing import Sizing, design_effect
from censjax.runtime.anchors import OverDevices, ThreadedProblem
from censjax.runtime.devices import check_devices

_FEW_PARAMETERS = 16
_FAR = 1e3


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
    """The options that say which objective is maximised, where, and by which solver."""

    solver: Solver
    devices: str | None
    divergence: str

    def __post_init__(self) -> None:
        check_solver(self.solver)
        check_devices(self.devices)
        check_choice("divergence", self.divergence, tuple(TITLES))

    def place(self, problem: SELProblem) -> SELProblem:
        near = replace(
            problem.near, scan=OverDevices(self.devices) if self.devices else None, divergence=self.divergence
        )
        return jax.block_until_ready(jax.device_put(ThreadedProblem(problem.moments, near)))

    def solve(self, problem: SELProblem, start: np.ndarray) -> Solution:
        solve = _solve_on_device if on_accelerator() else SELProblem.solve
        return to_numpy(solve(problem, start, solver=self.solver))


_solve_on_device = jax.jit(SELProblem.solve, static_argnames="solver")


def solve_linear(
    model: LinearModel, data: MomentData, nuisance: Nuisance | None, smoothing: Smoothing, engine: Engine
) -> SolvedSEL:
    check_memory(len(data.observed), len(model.regressors), "conditional")
    columns, sizing = _linear_columns(model, data, nuisance, not smoothing.is_fixed)

    def solve(arrangement: Arrangement) -> SolvedSEL:
        problem = engine.place(_linear_problem(columns, arrangement.near))
        solution = engine.solve(problem, problem.pilot(np.zeros(len(model.regressors))))
        # With weak instruments the objective can rise through infinity, to a maximum on the other side.
        if _FAR < (size := np.abs(solution.params).max()) < np.inf:
            beyond = engine.solve(problem, -solution.params * (_FAR**0.5 / size))
            solution = beyond if beyond.converged else solution
        return SolvedSEL(problem, solution, model.offset, model.jacobian, arrangement, nuisance)

    return _widening(solve, build_neighbourhoods(data.given, smoothing, sizing), data, smoothing, sizing)


def unsolved_linear(model: LinearModel, data: MomentData, nuisance: Nuisance | None) -> SELProblem:
    """The conditional problem with automatic neighbourhoods, in the model's internal parameters."""
    columns, sizing = _linear_columns(model, data, nuisance, True)
    return _linear_problem(columns, build_neighbourhoods(data.given, Smoothing(), sizing).near)


def _linear_columns(
    model: LinearModel, data: MomentData, nuisance: Nuisance | None, adapt: bool
) -> tuple[np.ndarray, Sizing]:
    sizing, columns = _sizing(data, 1, len(model.regressors), [model.y]), model.internal_columns()
    # ρ is linear in g, so the columns are transformed once for every θ.
    columns = columns if nuisance is None else nuisance.missing.transform(columns)
    return columns, _with_two_stage_residuals(sizing, model, data, columns) if adapt else sizing


def _linear_problem(columns: np.ndarray, near: Neighbourhoods) -> SELProblem:
    return SELProblem(LinearMoments(near.arrange(columns[0]), near.arrange(columns[1:])), near)


def solve_function(
    model: FunctionModel, data: MomentData, smoothing: Smoothing, options: NuisanceOptions, engine: Engine
) -> SolvedSEL:
    start, count = model.parameters.flat, len(data.observed)
    sizing = _sizing(data, model.moment.size, len(start), model.columns.values())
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
        targets = np.asarray(unsorted_moments(moments, pilot))
        nuisance = estimate_nuisance(data, options, targets, Curves.of(data, targets))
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
    count = len(data.observed)
    # With the controls first, the last axes are what the excluded instruments add to them.
    terms = dict(sorted(data.given.terms.items(), key=lambda term: term[0] not in model.regressors))
    instruments, names, _ = orthonormal(terms, np.ones(count))
    loadings = columns @ instruments.T / count
    slopes = np.linalg.lstsq(loadings[1:].T, loadings[0])[0]
    sizing = replace(sizing, residuals=(np.r_[1.0, -slopes] @ columns)[None])
    if len(names) < 3 or not model.endogenous:
        return sizing
    endogenous = np.linalg.inv(model.jacobian).T[[list(model.regressors).index(name) for name in model.endogenous]]
    stage, added = endogenous @ loadings[1:], np.array([name in model.excluded for name in names])
    explained = stage[:, added] @ instruments[added]
    unexplained = endogenous @ columns[1:] - stage @ instruments
    # Canonical variates are the same however the endogenous regressors are ordered or coded.
    mix = whitener(explained + unexplained, count)
    axes, strengths, _ = np.linalg.svd(mix @ stage[:, added])
    mix, reached = axes.T @ mix, int((strengths > 1e-8).sum())
    return replace(sizing, first_stage=mix[:reached] @ explained, unexplained=mix @ unexplained)


def _sizing(data: MomentData, moments: int, parameters: int, read: Iterable[np.ndarray]) -> Sizing:
    given = data.given
    if not given.continuous and (restrictions := (given.cells.max() + 1) * moments) < parameters:
        raise IdentificationError(
            f"{parameters} coefficients are not identified by {restrictions} restrictions: the conditioning "
            f"variables ({', '.join(given.variables) or 'none'}) take too few values. Add an instrument."
        )
    marks = np.zeros(given.rows)
    for column in read:
        marks[data.observed] += bounded(column[data.observed], 1.0) ** 2
    effect = design_effect((feature.values for feature in given.features), data.survey.clusters)
    return Sizing(data.survey.weights, data.observed, moments, parameters, marks, effect)
