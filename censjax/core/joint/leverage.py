"""The leverage of a row that shows every regressor."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from censjax.core.arrays import Array
from censjax.core.joint.model import JointRow, Law, outcome_index
from censjax.core.normal_model import Scalars


@dataclass(frozen=True)
class InformationRoot:
    """A row function whose gradient u gives the row's information about the outcome's coefficients as u u'."""

    row: JointRow

    def __call__(self, at: Scalars, columns: Scalars) -> Array:
        fixed = jax.lax.stop_gradient(dict(at))
        curvature = jax.grad(jax.grad(lambda gamma: self.row(fixed | {"gamma": gamma}, columns)))(fixed["gamma"])
        model = self.row.model
        kappa = Law.of(model, at).loadings(model, at) if model.endogenous else ()
        return jnp.sqrt(jnp.maximum(-curvature, 0.0)) * outcome_index(model, at, columns, columns["x"], kappa)
