"""The scores for departures from the normal law, by which a fit is checked."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.likelihood.assembler import Scalars
from censjax.core.likelihood.entry import log_entered
from censjax.core.likelihood.pieces import by_component
from censjax.core.likelihood.rows import Row
from censjax.core.likelihood.scalar_algebra import dot, plus, times

# Bumps narrower than the law have bounded scores, so their tests keep their size where those
# of the third and fourth moments do not.
BUMP_CENTRES = (-1.3, 0.0, 1.3)
_BUMP_LOG_WIDTH = np.log(0.6)
# Noise in the index this small has the score of overdispersion, and a finite variance at any count.
NUDGES = (-0.01, 0.01)


@dataclass(frozen=True)
class Bumps:
    """The scores for mixing a further component into a normal model: three a regressor, and then the outcome's."""

    row: Row

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        model = self.row.model
        piece, count, continuous = by_component(model, at, columns)[1], model.modelled, model.family.has_units
        # Each bump moves one of the regressors or the outcome. The first line moves nothing.
        moves = [(j, centre) for j in range(count) for centre in BUMP_CENTRES]
        moves += [(count, centre) for centre in (BUMP_CENTRES if continuous else NUDGES)]
        moved = np.array([np.zeros(count + 1), *(np.eye(count + 1)[j] for j, _ in moves)])
        centres = moved * np.array([0.0, *(centre for _, centre in moves)])[:, None]

        def bumped(centre: Array, log_width: Array) -> tuple[Array, Array]:
            # A regressor's bump moves its own innovation, which keeps the score bounded under correlation.
            bump = piece._replace(
                intercept=piece.intercept + centre[-1] * jnp.exp(piece.log_sd),
                log_sd=piece.log_sd + log_width[-1] if continuous else piece.log_sd,
                log_diagonal=plus(piece.log_diagonal, log_width[:-1]),
                mean=plus(piece.mean, times(piece.root, centre)),
                root=[[dot([entry], [jnp.exp(log_width[j])]) for j, entry in enumerate(line)] for line in piece.root],
            )
            entered = log_entered(model, bump, at, columns) if self.row.enters_late(columns) else 0.0
            return self.row.given(bump, at, columns)[0], entered

        logs, entered = jax.vmap(bumped)(centres, moved * _BUMP_LOG_WIDTH)
        return jnp.expm1(logs[1:] - logs[0]) - jnp.expm1(entered[1:] - entered[0])
