"""Turns a per-row log-likelihood into a value, gradient, Hessian and scores.

A row function sees the parameters only through a few linear indices and scalars. Autodiff works on
that small function, and matrix products with the designs build the full derivatives.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, combinations_with_replacement, compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from censjax.core.arrays import Array, computed_once, namespace

Scalars = Mapping[str, Array]
RowFunction = Callable[[Scalars, Scalars], Array]
"""Maps one row's indices and that row's columns, all scalars, to its log-likelihood. Must be hashable."""


_ERROR_LAW = ("log_sigma_e", "trait_e")


class Index(NamedTuple):
    """A named group of parameters: the coefficients on a design or, without one, one scalar."""

    name: str
    design: str = ""
    size: int = 1


@dataclass(frozen=True)
class ParameterLayout:
    """Where each index's parameters lie in the flat vector.

    Attributes:
        wide: differentiate in all indices at once, so that the program does not grow with their number.
    """

    indices: tuple[Index, ...]
    wide: bool = False

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = accumulate(index.size for index in self.indices)
        return {i.name: slice(end - i.size, end) for i, end in zip(self.indices, ends, strict=True)}

    @property
    def size(self) -> int:
        return sum(index.size for index in self.indices)

    @cached_property
    def without_widths(self) -> "ParameterLayout":
        """All that a row function knows of it: which indices there are, and which vary over the rows."""
        return ParameterLayout(tuple(Index(i.name, "some" * bool(i.design)) for i in self.indices), self.wide)

    def __getitem__(self, name: str) -> Index:
        return next(index for index in self.indices if index.name == name)

    def split(self, flat: Array) -> dict[str, Array]:
        """Name the parts of an array whose first axis runs over the parameters."""
        return {name: flat[place] for name, place in self.slices.items()}

    def join(self, parts: Mapping[str, Array]) -> Array:
        """The inverse of `split`. A scalar may stand for a part of length one."""
        xp = namespace(dict(parts))
        return xp.concatenate([xp.atleast_1d(parts[index.name]) for index in self.indices])

    def mask(self, name: str) -> np.ndarray:
        """(p,) True at the parameters of one index."""
        return np.repeat([i.name == name for i in self.indices], [i.size for i in self.indices])


class Block(NamedTuple):
    """Some rows of a sample. Padding has weight 0 and finite values.

    Attributes:
        designs: each (k, B). Rows lie along the last axis, over which arithmetic vectorises.
        columns: each (B,), or (m, B) to give each row a vector.
        weights: (B,).
        shared: further columns, which are the same for every row and have no axis for the rows.
    """

    designs: dict[str, Array]
    columns: dict[str, Array]
    weights: Array
    shared: dict[str, Array]

    def cut(self, rows: slice) -> "Block":
        designs, columns = (
            {name: array[..., rows] for name, array in part.items()} for part in (self.designs, self.columns)
        )
        return Block(designs, columns, self.weights[rows], self.shared)

    def sharing(self, constants: Mapping[str, Array]) -> "Block":
        return self._replace(shared={**self.shared, **constants}) if constants else self


@partial(jax.jit, static_argnums=(0, 1))
def block_derivatives(row: RowFunction, layout: ParameterLayout, params: Array, block: Block) -> Array:
    """The weighted sum of `row` over a block, with its derivatives, packed as `unpack` reads them."""
    terms = row_terms(row, layout.without_widths, indices_at(layout, params, block), block._replace(designs={}))
    return assembled(terms, layout, block)


@partial(jax.jit, static_argnums=(0, 1))
def row_terms(row: RowFunction, layout: ParameterLayout, at: dict[str, Array], block: Block) -> Any:
    """The rows' values and derivatives in the indices `at`, for `assembled`. It reads no design."""
    return (_wide_terms if layout.wide else _narrow_terms)(row, layout, at, block)


def assembled(terms: Any, layout: ParameterLayout, block: Block) -> Array:
    """`block_derivatives` from `row_terms`, in JAX or in NumPy."""
    return (_wide_sums if layout.wide else _narrow_sums)(terms, layout, block)


def _narrow_terms(
    row: RowFunction, layout: ParameterLayout, at: dict[str, Array], block: Block
) -> dict[tuple[str, ...], Array]:
    names = [index.name for index in layout.indices]
    keys = [(), *((name,) for name in names), *combinations_with_replacement(names, 2)]
    first_order = jax.jit(jax.value_and_grad(row), inline=True)

    @partial(jax.jit, inline=True)
    def second_order(at: dict[str, Array], columns: dict[str, Array]) -> list[Array]:
        value, slopes = first_order(at, columns)
        terms: dict[tuple[str, ...], Array] = {(): value, **{(name,): slopes[name] for name in names}}
        # One tangent at a time lets JAX skip the terms that an index does not enter.
        for a in names:
            curvatures = jax.jvp(lambda own, a=a: first_order(at | {a: own}, columns)[1], (at[a],), (jnp.ones(()),))[1]
            terms |= {(a, b): curvatures[b] for b in names}
        return [terms[key] for key in keys]

    terms = computed_once(jnp.isfinite(block.weights[0]), lambda: _at_indices(second_order, layout, at, block))
    # Many second derivatives are zero by the model's structure, and need no matrix product.
    one_row = jax.tree.map(lambda column: column[..., 0], block.columns) | block.shared
    outputs = second_order.trace(dict.fromkeys(names, at[names[0]][0]), one_row).jaxpr.jaxpr.outvars
    needed = [
        len(key) < 2 or not isinstance(out, Literal) or out.val != 0 for key, out in zip(keys, outputs, strict=True)
    ]
    return dict(compress(zip(keys, terms, strict=True), needed))


def _narrow_sums(terms: dict[tuple[str, ...], Array], layout: ParameterLayout, block: Block) -> Array:
    xp, sums, sizes = namespace(terms), _contract(terms, layout, block), {i.name: i.size for i in layout.indices}

    def cell(a: str, b: str) -> Array:
        return sums[a, b] if (a, b) in sums else sums[b, a].T if (b, a) in sums else xp.zeros((sizes[a], sizes[b]))

    hessian = xp.concatenate([xp.concatenate([cell(a, b) for b in sizes], axis=1) for a in sizes])
    return xp.concatenate([sums[()].ravel(), *(sums[name,].ravel() for name in sizes), hessian.ravel()])


def slopes_among(terms: Any, layout: ParameterLayout) -> dict[str, Array]:
    """`row_slopes` from `row_terms`."""
    if layout.wide:
        return dict(zip(_directions(layout), terms.row_slopes, strict=True))
    return {index.name: terms[index.name,] for index in layout.indices}


def information_root(terms: Any, layout: ParameterLayout, block: Block) -> Array:
    """(p, B) u, for which u u' is a row's weighted information about the first index, the outcome's η.

    Whatever else moves η has a mixed derivative with it that is the row's curvature times the size of that move.
    """
    xp, first = namespace(terms), layout.indices[0].name
    if layout.wide:
        mixed = dict(zip(_directions(layout), terms.curvatures[first], strict=True))
    else:
        mixed = {i.name: terms.get((first, i.name), 0.0) * block.weights for i in layout.indices}
    informative = mixed[first] < 0
    factor = informative / -xp.sqrt(xp.where(informative, -mixed[first], 1.0))
    moves = {name: part * (not name.startswith(_ERROR_LAW)) for name, part in mixed.items()}
    return scores_of(moves, layout, block._replace(weights=factor))


@partial(jax.jit, static_argnums=(0, 1))
def block_gradient(row: RowFunction, layout: ParameterLayout, params: Array, block: Block) -> Array:
    """The start of `block_derivatives`, without the Hessian."""
    value, gradient = jax.value_and_grad(lambda params: over_rows(row, layout, params, block) @ block.weights)(params)
    return jnp.append(value, gradient)


def unpack(packed: Array, layout: ParameterLayout) -> tuple[Array, Array, Array]:
    """Split a sum of `block_derivatives` into the value, gradient (p,) and Hessian (p, p)."""
    size = layout.size
    return packed[0], packed[1 : size + 1], packed[size + 1 :].reshape(size, size)


@partial(jax.jit, static_argnums=(0, 1))
def block_scores(row: RowFunction, layout: ParameterLayout, params: Array, block: Block) -> Array:
    """Each row's weighted gradient, (p, B)."""
    return scores_of(over_rows(jax.grad(row), layout, params, block), layout, block)


def block_products(row: RowFunction, layout: ParameterLayout, params: Array, block: Block) -> Array:
    """The cross-products (p, p) of `block_scores`."""
    scores = block_scores(row, layout, params, block)
    return scores @ scores.T


@partial(jax.jit, static_argnums=(0, 1))
def row_slopes(row: RowFunction, layout: ParameterLayout, at: dict[str, Array], block: Block) -> dict[str, Array]:
    """Each row's derivative (B,) in each index."""
    return _at_indices(jax.grad(row), layout, at, block)


def scores_of(slopes: dict[str, Array], layout: ParameterLayout, block: Block) -> Array:
    """`block_scores` from `row_slopes`, in JAX or in NumPy."""
    factors = [(slopes[i.name] * block.weights, _design(i.design, block)) for i in layout.indices]
    if namespace(slopes, block.weights) is jnp:
        return jnp.concatenate([slope * design for slope, design in factors])
    scores = np.empty((layout.size, len(block.weights)))
    for (slope, design), place in zip(factors, layout.slices.values(), strict=True):
        np.multiply(slope, design, out=scores[place])
    return scores


def over_rows(function: Callable, layout: ParameterLayout, params: Array, block: Block) -> Array:
    """Apply a function of one row's indices and columns to every row of a block."""
    return _at_indices(function, layout, indices_at(layout, params, block), block)


def indices_at(layout: ParameterLayout, params: Array, block: Block) -> dict[str, Array]:
    """Each index (B,), or (1,) if it has no design."""
    parts = layout.split(params)
    return {i.name: parts[i.name] @ block.designs[i.design] if i.design else parts[i.name] for i in layout.indices}


def _at_indices(function: Callable, layout: ParameterLayout, at: dict[str, Array], block: Block) -> Array:
    at = {i.name: at[i.name] if i.design else at[i.name][0] for i in layout.indices}
    # Scalars stay unbatched, so that what depends on them alone is computed once.
    axes = {index.name: 0 if index.design else None for index in layout.indices}
    return jax.vmap(lambda at, columns: function(at, columns | block.shared), in_axes=(axes, -1))(at, block.columns)


row_values = jax.jit(_at_indices, static_argnums=(0, 1))


class _WideTerms(NamedTuple):
    """A block's weighted sum with its derivatives. The D `_directions` are the linear indices and then the S scalars.

    Attributes:
        slopes, curvatures: (B,) and (D, B) for each linear index.
        scalar_slopes, scalar_curvatures: (S,) and (D, S).
        row_slopes: (D, B) without the weights.
    """

    value: Array
    slopes: dict[str, Array]
    scalar_slopes: Array
    curvatures: dict[str, Array]
    scalar_curvatures: Array
    row_slopes: Array


def _directions(layout: ParameterLayout) -> list[str]:
    return [index.name for index in sorted(layout.indices, key=lambda index: not index.design)]


def _wide_terms(row: RowFunction, layout: ParameterLayout, at: dict[str, Array], block: Block) -> _WideTerms:
    """Differentiate the block's sum, so that work on the scalars alone is not repeated for each row."""
    linear = [index for index in layout.indices if index.design]
    plain = ParameterLayout(tuple(index for index in layout.indices if not index.design))
    scalars = jnp.concatenate([jnp.zeros(0), *(at[index.name] for index in plain.indices)])
    point, count = ({index.name: at[index.name] for index in linear}, scalars), len(linear)

    def total(point: tuple[dict[str, Array], Array]) -> tuple[Array, Array]:
        values = _at_indices(row, layout, point[0] | plain.split(point[1]), block)
        return jnp.sum(values * block.weights), values

    def along(direction: Array) -> tuple[Any, Any]:
        tangent = {index.name: jnp.full_like(at[index.name], direction[i]) for i, index in enumerate(linear)}
        return jax.jvp(jax.value_and_grad(total, has_aux=True), (point,), ((tangent, direction[count:]),))

    def terms() -> _WideTerms:
        found, moved = jax.vmap(along, out_axes=(None, 0))(np.eye(count + plain.size))
        ((value, _), (slopes, scalar_slopes)), ((_, row_slopes), (curvatures, scalar_curvatures)) = found, moved
        return _WideTerms(value, slopes, scalar_slopes, curvatures, scalar_curvatures, row_slopes)

    return computed_once(jnp.isfinite(block.weights[0]), terms)


def _wide_sums(terms: Any, layout: ParameterLayout, block: Block) -> Array:
    value, slopes, scalar_slopes, curvatures, scalar_curvatures, _ = terms
    xp, linear = namespace(value), [index for index in layout.indices if index.design]
    places, count = layout.split(np.arange(layout.size)), len(linear)
    designs, cells = [_design(index.design, block) for index in linear], {}
    gradient = []
    for a, (index, design) in enumerate(zip(linear, designs, strict=True)):
        with_scalars = design @ xp.concatenate([slopes[index.name][None], curvatures[index.name][count:]]).T
        gradient.append(with_scalars[:, 0])
        cells[a, count] = with_scalars[:, 1:]
        cells |= {(a, b): (design * curvatures[index.name][b]) @ designs[b].T for b in range(a, count)}
    cells[count, count], parts = scalar_curvatures[count:], range(count + 1)
    hessian = xp.block([[cells[a, b] if a <= b else cells[b, a].T for b in parts] for a in parts])
    order = np.argsort(np.concatenate([places[name] for name in _directions(layout)]))
    return xp.concatenate(
        [value[None], xp.concatenate([*gradient, scalar_slopes])[order], hessian[np.ix_(order, order)].ravel()]
    )


def _design(name: str | None, block: Block) -> Array:
    return block.designs[name] if name else np.ones((1, len(block.weights)))


def _contract(
    terms: dict[tuple[str, ...], Array], layout: ParameterLayout, block: Block
) -> dict[tuple[str, ...], Array]:
    """Sum each per-row term, times the designs of the indices in its key, to a (k, k') matrix."""
    design_of = {index.name: index.design for index in layout.indices}
    families: dict[tuple[str | None, ...], list[tuple[str, ...]]] = {}
    for key in terms:
        designs = [design_of[name] for name in key if design_of[name]]
        families.setdefault(tuple([None, None, *designs][-2:]), []).append(key)

    sums = {}
    # Terms that share their designs share one matrix product.
    for (left, right), keys in families.items():
        weighted = namespace(terms).stack([terms[key] for key in keys]) * block.weights
        first, second = _design(left, block), _design(right, block)
        if left == right and 1 < len(first) <= 4 * len(keys) and isinstance(weighted, jax.Array):
            # The products of a narrow design's columns serve every term, and are half as many by symmetry.
            pairs = np.triu_indices(len(first))
            places = np.zeros((len(first),) * 2, dtype=int)
            places[pairs] = places.T[pairs] = np.arange(len(pairs[0]))
            products = ((first[pairs[0]] * first[pairs[1]]) @ weighted.T).T[:, places]
        else:
            products = (weighted[:, None] * first).reshape(-1, len(block.weights)) @ second.T
        for key, part in zip(keys, products.reshape(len(keys), len(first), len(second)), strict=True):
            scalar_last = len(key) == 2 and not design_of[key[1]]
            sums[key] = part.T if scalar_last else part
    return sums
