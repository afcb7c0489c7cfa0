"""A flexible law's expansion over a block, for the Python driver."""

import numpy as np

from censjax.core.arrays import like
from censjax.core.flexible.likelihood import Expansion, row_terms
from censjax.core.likelihood.assembler import Block, ParameterLayout
from censjax.runtime.programs import Program

_terms = Program(row_terms, 2)


def expansion(hidden: bool, layout: ParameterLayout, params: np.ndarray, block: Block) -> Expansion:
    return Expansion.of(hidden, layout, params, block, lambda *arguments: like(block.weights, _terms(*arguments)))
