"""The exceptions that censjax raises."""


class CensjaxError(ValueError):
    """The base of every error that censjax raises about a model or its data."""


class FormulaError(CensjaxError):
    """The formula cannot be read, or asks for a model that censjax does not fit."""


class DataError(CensjaxError):
    """A column is absent or holds values that the model cannot use."""


class OptionError(CensjaxError):
    """An option has an invalid value or contradicts another."""


class IdentificationError(CensjaxError):
    """The data do not determine a coefficient."""


class ConvergenceError(CensjaxError):
    """The solver did not reach a maximum."""


class PrecisionError(CensjaxError):
    """The core was called with JAX in 32-bit mode."""


def check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse a value that is not one of an option's choices."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise OptionError(f"{option} must be one of {listed}, not {value!r}.")
