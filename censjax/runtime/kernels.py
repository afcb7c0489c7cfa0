"""The assembler's passes over a block, for the Python driver.

Only the row function is compiled, and it sees indices, not designs. So one program serves a kind of model whatever its
columns, and NumPy forms the matrix products. The results for a block of JAX arrays stay in JAX.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from censjax.core.arrays import like, namespace
from censjax.core.likelihood import assembler, stacked
from censjax.core.likelihood.assembler import Block, ParameterLayout, RowFunction
from censjax.runtime.programs import Program
from censjax.runtime.reduction import Run

_values = Program(assembler.row_values, 2)
_slopes = Program(assembler.row_slopes, 2)
_terms = Program(assembler.row_terms, 2)
_run_sum = Program(stacked.run_sum, 4)


def run_sum(function: Callable, row: RowFunction, layout: ParameterLayout, params: np.ndarray, run: Run) -> np.ndarray:
    """Add up a function of the assembler's over some blocks, in one call.

    This also compiles the matrix products, for one shape of the designs. Only very many rows repay that.
    """
    return np.asarray(_run_sum(function, row, layout, run.size, params, run.rows, run.length))


def block_values(function: Callable, layout: ParameterLayout, params: np.ndarray, block: Block) -> Any:
    """A function of one row's indices and columns, for every row of a block."""
    return _run(_values, function, layout, params, block)


def block_scores(row: RowFunction, layout: ParameterLayout, params: np.ndarray, block: Block) -> np.ndarray:
    """Each row's weighted gradient, (p, B)."""
    if namespace(block.weights) is not np:
        return assembler.block_scores(row, layout, params, block)
    return assembler.scores_of(_run(_slopes, row, layout, params, block), layout, block)


def block_terms(row: RowFunction, layout: ParameterLayout, params: np.ndarray, block: Block) -> Any:
    """`assembler.row_terms` at some parameters."""
    return _run(_terms, row, layout, params, block)


def block_derivatives(row: RowFunction, layout: ParameterLayout, params: np.ndarray, block: Block) -> np.ndarray:
    """The weighted sum of `row` over a block, with its derivatives, packed as `assembler.unpack` reads them."""
    terms = block_terms(row, layout, params, block)
    if not layout.wide:
        # Most of a small sample's block is padding, which the matrix products can skip.
        real = len(block.weights) - np.argmax(block.weights[::-1] != 0)
        terms, block = {key: term[:real] for key, term in terms.items()}, block.cut(slice(real))
    # Like compiled code, the solver looks for NaN and inf in the result.
    with np.errstate(all="ignore"):
        return assembler.assembled(terms, layout, block)


def _run(program: Program, function: Callable, layout: ParameterLayout, params: np.ndarray, block: Block) -> Any:
    at = assembler.indices_at(layout, namespace(params).asarray(params, dtype=float), block)
    return like(block.weights, program(function, layout.without_widths, at, block._replace(designs={})))
