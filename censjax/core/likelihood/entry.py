"""Delayed entry: the chance that a row was still free of the event when it came under observation."""

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.families.family import rate_of
from censjax.core.likelihood.integrals import hermite, log_sum
from censjax.core.likelihood.model import Model
from censjax.core.likelihood.pieces import Piece
from censjax.core.likelihood.scalar_algebra import dot, plus, times, transposed

_NODES = 24


def log_entered(model: Model, piece: Piece, at: Scalars, row: Scalars) -> Array:
    """Within one piece. Under a law it is averaged over the regressors, seen or not, since survival selects them."""
    before = model.family.before_entry(at, row)
    if not model.modelled:
        return -before * rate_of(piece.outcome_index(model, list(row["x"]), row))
    if model.basis:
        nodes, weights = hermite(model.regressors, _NODES * model.regressors)
        indices = jax.vmap(lambda u: piece.outcome_index(model, plus(piece.mean, times(piece.root, u)), row))(nodes)
    else:
        (nodes, weights), through = hermite(1, _NODES), times(transposed(piece.root), piece.slopes)
        # The root has no derivative at zero, where a search may start.
        indices = piece.outcome_index(model, piece.mean, row) + jnp.sqrt(dot(through, through) + 1e-8) * nodes[:, 0]
    return log_sum(-before * rate_of(indices), weights)
