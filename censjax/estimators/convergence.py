"""Turns a solver's status into advice."""

from censjax.core.solve.newton import Solution, Status
from censjax.errors import ConvergenceError

_CAUSES = {
    Status.TOO_MANY_STEPS: "the estimates were still moving at the last step allowed, so a coefficient may be "
    "running off to infinity",
    Status.STALLED: "no step improves the objective, though its gradient is not zero",
    Status.NOT_FINITE: "the objective or its derivatives are not finite at the starting values",
    Status.NOT_IDENTIFIED: "the objective is flat in some direction, so the data do not determine every coefficient",
    Status.OUTSIDE_HULL: "in some neighbourhoods the moments do not take both signs at any coefficients that were "
    "found (zero is outside their convex hull). Use a wider bandwidth or the automatic one",
    Status.INNER_FAILED: "the multipliers of some neighbourhoods could not be solved for. Use a wider bandwidth",
}


def require_convergence(solution: Solution, allow_unconverged: bool) -> tuple[str, ...]:
    """Raise unless the solve converged or the caller allows it not to. Returns the notes for the result."""
    if solution.converged:
        return ()
    message = f"The fit did not converge: {_CAUSES[Status(int(solution.status))]}."
    if not allow_unconverged:
        raise ConvergenceError(f"{message} Pass allow_unconverged=True to see where it stopped.")
    return (message,)
