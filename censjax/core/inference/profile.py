"""Finds where a profile likelihood ratio crosses a critical value."""

from typing import NamedTuple

from censjax.core.arrays import Array, choose, loop, namespace
from censjax.core.solve.newton import Objective, Solution, equilibrate
from censjax.core.solve.restricted import Restriction, maximise_restricted

HORIZON = 1e5
"""A set that reaches this many Wald half-widths from the estimate is taken to be unbounded."""

_GROWTH = 1.6
_MAX_POINTS = 120
# Weak identification, which splits a set, first shows as an end this far from the quadratic one.
_IRREGULAR = 2.0


class Profile(NamedTuple):
    """The likelihood ratio of one linear combination of the parameters.

    Attributes:
        best: the unrestricted solution.
        direction: (p,) the combination.
        bread: (p, p) the inverse of -H at `best`.
        critical: the value of the raw ratio at which the set ends.
    """

    objective: Objective
    best: Solution
    direction: Array
    bread: Array
    critical: Array
    radius: float = float("inf")

    @property
    def half_width(self) -> Array:
        """That of the interval which a quadratic objective would give. Distances are in these units."""
        return (self.critical * (self.direction @ self.bread @ self.direction)) ** 0.5


class Crossing(NamedTuple):
    """An end of a confidence set.

    Attributes:
        distance: from the estimate, in half-widths. Infinite if there is no crossing, NaN if the search failed.
        solution: the last restricted solution that was found.
    """

    distance: Array
    solution: Solution


class _Search(NamedTuple):
    behind: Array
    ahead: Array
    trial: Array
    solution: Solution
    found: Array
    count: Array


def confidence_set(profile: Profile) -> Array:
    """(3, 2) the set's pieces as distances from the estimate: one to its left, its own, and one to its right.

    An outer piece that does not exist is NaN. So is the middle one, if the search failed.
    """
    xp = namespace(profile.best.params)

    def going(state: tuple[Array, Array, Solution, Solution]) -> Array:
        turn, distances = state[:2]
        return (turn < 2) | ((turn < 6) & ~(distances[0] < _IRREGULAR).all())

    def step(state: tuple[Array, Array, Solution, Solution]) -> tuple[Array, Array, Solution, Solution]:
        """Find the next crossing on the left, then on the right, and so on outwards."""
        turn, distances, this_side, other_side = state
        depth, side = turn // 2, turn % 2
        after = Crossing(xp.where(depth == 0, 0.0, distances[depth - 1, side]), this_side)
        found = next_crossing(profile, 2 * side - 1, after, inside=depth != 1)
        here = xp.arange(6).reshape(3, 2) == turn
        return turn + 1, xp.where(here, found.distance, distances), other_side, found.solution

    first = (xp.asarray(0), xp.full((3, 2), xp.inf), profile.best, profile.best)
    leave, enter, end = loop(xp, going, step, first)[1]
    outer = xp.where(xp.isfinite(enter), xp.stack([enter, xp.nan_to_num(end, nan=xp.inf, posinf=xp.inf)]), xp.nan)
    return profile.half_width * xp.stack([-outer[::-1, 0], leave * xp.asarray([-1, 1]), outer[:, 1]])


def next_crossing(profile: Profile, sign: Array, after: Crossing, inside: Array = True) -> Crossing:
    """Walk away from the estimate, on from `after`, until the set is left (or, if not `inside`, entered)."""
    xp = namespace(profile.best.params)
    centre = profile.direction @ profile.best.params
    unit = sign * profile.half_width

    def step(search: _Search) -> _Search:
        solution = _fixed_at(profile, centre + unit * search.trial, search.solution)
        ratio = xp.maximum(2 * (profile.best.derivatives.value - solution.derivatives.value), 1e-300)
        root = xp.sqrt(ratio / profile.critical)
        within = (root < 1) & solution.derivatives.exact
        # An unfinished search understates the restricted maximum, so it can prove only that a point is within.
        trusted = solution.converged & solution.derivatives.exact
        crossed = within != inside
        behind = xp.where(crossed, search.behind, search.trial)
        ahead = xp.where(crossed, search.trial, search.ahead)

        # The root of the ratio is nearly linear, and the envelope theorem gives its slope.
        path = _pull(profile, solution) @ profile.direction
        slope = -unit * (solution.derivatives.gradient @ path) / (profile.direction @ path)
        newton = search.trial + (1 - root) * root * profile.critical / slope
        growth = xp.where(search.trial < 30, _GROWTH, _GROWTH**4)
        reach = xp.where(xp.isfinite(ahead), ahead, growth * search.trial)
        useful = trusted & (newton > behind) & (newton < reach)
        trial = xp.where(useful, newton, xp.where(xp.isfinite(ahead), (behind + ahead) / 2, reach))

        found = xp.where(behind > HORIZON, xp.inf, xp.nan)
        found = xp.where(ahead - behind < 1e-9 * behind, behind, found)
        found = xp.where(trusted & (xp.abs(newton - search.trial) < 1e-4 * search.trial) & useful, newton, found)
        found = xp.where(trusted & (xp.abs(1 - root) < 1e-9), search.trial, found)
        # A bracket that closes on a failed solve marks no end of the set.
        failed = (ahead - behind < 1e-9 * behind) & ~solution.converged & solution.derivatives.exact
        failed |= ~profile.best.converged | ~xp.isfinite(unit)
        count = xp.where(failed, _MAX_POINTS, search.count + 1)
        kept = choose(trusted | within, solution, search.solution)
        return _Search(behind, ahead, trial, kept, xp.where(failed, xp.nan, found), count)

    def going(search: _Search) -> Array:
        return xp.isnan(search.found) & (search.count < _MAX_POINTS)

    trial = xp.where(after.distance > 0, 1.25 * after.distance, 1.0)
    infinity = xp.asarray(xp.inf, dtype=float)
    # There is nothing to look for beyond infinity, or beyond a failed search.
    found = xp.where(xp.isfinite(after.distance), xp.nan, infinity)
    first = _Search(1.001 * after.distance, infinity, trial, after.solution, found, xp.asarray(0))
    search = loop(xp, going, step, first)
    return Crossing(search.found, search.solution)


def _pull(profile: Profile, near: Solution) -> Array:
    """A matrix whose product with the direction is the tangent of the path of restricted maxima."""
    xp = namespace(near.params)
    scaled, scale = equilibrate(-near.derivatives.hessian)
    normal = profile.direction / scale
    across = xp.outer(normal, normal) / (normal @ normal)
    free = xp.eye(len(normal)) - across
    curvature, axes = xp.linalg.eigh(xp.nan_to_num(free @ scaled @ free + across))
    # Flat directions, such as those of a parameter at infinity, stay where they are.
    inverse = (axes * (curvature > 1e-12) / xp.maximum(curvature, 1e-12)) @ axes.T
    path = (normal - inverse @ free @ scaled @ normal) / scale
    return xp.outer(path, path)


def _fixed_at(profile: Profile, target: Array, near: Solution) -> Solution:
    xp = namespace(near.params)
    size = len(profile.direction)

    def restrict(params: Array) -> Restriction:
        gap = (profile.direction @ params - target)[None]
        return Restriction(gap, profile.direction[None], xp.zeros((1, size, size)))

    return maximise_restricted(
        profile.objective, restrict, near, _pull(profile, near), tolerance=1e-8, radius=profile.radius
    )
