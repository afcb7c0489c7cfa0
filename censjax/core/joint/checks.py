"""Scores for departures from the joint normal model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.departures import BUMP_CENTRES, BUMP_LOG_WIDTH
from censjax.core.joint.model import JointRow, Law
from censjax.core.joint.small import dot, times
from censjax.core.normal_model import Scalars

# Noise in the index this small has the score of overdispersion, and a finite variance at any count.
_NUDGES = np.array([-0.01, 0.01])


@dataclass(frozen=True)
class Bumps:
    """The scores for mixing a further component into a normal model: three a regressor, and then the outcome's."""

    row: JointRow

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        model = self.row.model
        law, count, continuous = Law.of(model, at), model.regressors, model.family == "gaussian"
        # Each bump moves one of the regressors or the outcome. The first line moves nothing.
        moves = [(j, centre) for j in range(count) for centre in BUMP_CENTRES]
        moves += [(count, centre) for centre in (BUMP_CENTRES if continuous else _NUDGES)]
        moved = np.array([np.zeros(count + 1), *(np.eye(count + 1)[j] for j, _ in moves)])
        centres = moved * np.array([0.0, *(centre for _, centre in moves)])[:, None]

        kappa = law.loadings(model, at)

        def bumped(centre: Array, log_width: Array) -> Array:
            changed = {"gamma": at["gamma"] + centre[-1] * jnp.exp(at.get("log_sigma_e", 0.0))}
            if continuous:
                changed["log_sigma_e"] = at["log_sigma_e"] + log_width[-1]
            # A regressor's bump moves its own innovation, which keeps the score bounded under correlation.
            narrowed = [[dot([entry], [jnp.exp(log_width[j])]) for j, entry in enumerate(line)] for line in law.root]
            return self.row.component({**at, **changed}, columns, times(law.root, centre), narrowed, kappa)

        logs = jax.vmap(bumped)(centres, moved * BUMP_LOG_WIDTH)
        return jnp.expm1(logs[1:] - logs[0])
