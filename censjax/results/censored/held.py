"""Takes the controls for row-varying limits out of a fit's coefficients again.

They are there for the sake of the censored regressors' slopes. The part of them that the user's controls explain, over
all rows, goes back to those controls, whose coefficients so keep their meaning.
"""

from collections.abc import Callable

import numpy as np

from censjax.core.arrays import namespace
from censjax.core.likelihood.assembler import Block
from censjax.core.likelihood.rows import Row
from censjax.core.solve.linear import whitener
from censjax.inputs.censored.sample import Sample


def reporting_matrix(sample: Sample) -> np.ndarray:
    """Takes the coefficients, in the order of the parameters, to those that the user sees."""
    place = {name: place for place, name in enumerate(sample.coefficient_names)}
    matrix = np.eye(len(place))
    if sample.held:
        _, explained = _projection(sample)
        count, end = len(explained), len(sample.names["gamma"])
        matrix = matrix + matrix[:, :count] @ explained @ matrix[count:end]
    return matrix[np.array([place[name] for name in sample.order])]


def projection_influence(sample: Sample, coefficients: np.ndarray) -> Callable[[Row, Block], np.ndarray]:
    """Gives each row's effect (k, B) on the reported coefficients, through what the user's controls explain."""
    (inverse, explained), whiten = _projection(sample), sample.scaling.whiteners["gamma"]
    unwhiten = namespace(whiten).linalg.inv(whiten)
    count = len(explained)
    slopes, lever = coefficients[count : len(unwhiten)], reporting_matrix(sample)[:, :count] @ inverse

    def influence(row: Row, block: Block) -> np.ndarray:
        controls, limits = (part @ block.designs["gamma"] for part in (unwhiten[:count], unwhiten[count:]))
        return lever @ controls * (slopes @ (limits - explained.T @ controls) * block.weights)

    return influence


def _projection(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The controls' inverse cross-products, and the coefficients of each limit's column on them."""
    design, count = sample.everyone.designs["gamma"], len(sample.held)
    controls, limits = design[:-count], design[-count:]
    root = whitener(controls, 1.0)
    return root.T @ root, root.T @ (root @ controls @ limits.T)
