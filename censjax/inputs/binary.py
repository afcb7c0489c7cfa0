"""Points out an outcome of zeros and ones in a linear model."""

import numpy as np

# So many rows clear a continuous outcome at almost no cost.
_FIRST = 32


def binary_outcome_notes(name: str, values: np.ndarray) -> tuple[str, ...]:
    if not all(((part == 0) | (part == 1)).all() for part in (values[:_FIRST], values)):
        return ()
    return (
        f"{name} is 0 or 1, so this is a linear probability model, whose coefficients are differences in its chance. "
        'For odds ratios, use mle with family="logit".',
    )
