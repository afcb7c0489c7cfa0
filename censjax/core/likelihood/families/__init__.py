"""The outcome families, by the names that `family=` takes."""

from censjax.core.likelihood.families.cox import Cox
from censjax.core.likelihood.families.family import Family
from censjax.core.likelihood.families.gaussian import Gaussian
from censjax.core.likelihood.families.logit import Logit
from censjax.core.likelihood.families.poisson import Poisson
from censjax.core.likelihood.families.probit import Probit
from censjax.core.likelihood.families.weibull import Weibull
from censjax.errors import check_choice

FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "logit": Logit(),
    "probit": Probit(),
    "poisson": Poisson(),
    "weibull": Weibull(),
    "cox": Cox(),
}


def family_named(name: str) -> Family:
    check_choice("family", name, tuple(FAMILIES))
    return FAMILIES[name]
