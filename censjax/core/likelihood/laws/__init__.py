"""The laws of hidden values, by the names that `dist=` takes."""

from censjax.core.likelihood.laws.law import Law
from censjax.core.likelihood.laws.mixture import Mixture

NORMAL = Law()
LAWS: dict[str, Law] = {law.name: law for law in (NORMAL, Mixture())}
