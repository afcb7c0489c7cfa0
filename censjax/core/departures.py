"""Scores for departures from the normal model, computed from any of its row functions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.assembler import RowFunction
from censjax.core.normal_model import Scalars

# Bumps narrower than the law have bounded scores, so their tests keep their size where those
# of the third and fourth moments do not.
BUMP_CENTRES = np.array([-1.3, 0.0, 1.3])
BUMP_LOG_WIDTH = np.log(0.6)


@dataclass(frozen=True)
class Departures:
    """Maps a row to terms that have mean zero, given the uncensored regressors, if the model is right.

    `regressor` and `error` (3,) are the scores for mixing a normal bump into the law of v or ε, to the left,
    in the middle and to the right. `slopes` are the row's derivatives in its indices.
    """

    row: RowFunction

    def __call__(self, at: Scalars, columns: Scalars) -> dict[str, Array]:
        value, slopes = jax.value_and_grad(self.row)(at, columns)

        def bumps(location: str, log_sd: str) -> Array:
            moved = {location: at[location] + jnp.exp(at[log_sd]) * BUMP_CENTRES, log_sd: at[log_sd] + BUMP_LOG_WIDTH}
            return jnp.expm1(self.row({**at, **moved}, columns) - value)

        return {"regressor": bumps("theta", "log_sigma_v"), "error": bumps("gamma", "log_sigma_e"), "slopes": slopes}
