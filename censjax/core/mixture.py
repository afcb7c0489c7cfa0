"""The row functions for a regressor whose law is a mixture of normals.

Component 0 has the standard deviation σv. Each further component k has three scalars: `logit_k` (the log of its
weight over component 0's), `shift_k` (its distance from component 0, in units of σv) and `log_ratio_k` (the log
of its standard deviation over σv). The mixture is centred, so Z'θ stays the mean of x.
"""

import jax
import jax.numpy as jnp
import numpy as np

from censjax.core.arrays import Array
from censjax.core.assembler import Index, Layout
from censjax.core.normal_model import Scalars, hidden_row, seen_row

TRAITS = ("logit", "shift", "log_ratio")


def mixture_layout(normal: Layout, count: int) -> Layout:
    return Layout((*normal.indices, *(Index(f"{trait}_{k}") for k in range(1, count) for trait in TRAITS)))


def component_count(layout: Layout) -> int:
    return 1 + sum(index.name.startswith("logit_") for index in layout.indices)


def shape(at: Scalars) -> tuple[Array, Array, Array]:
    """The components' log weights, means and log standard deviations, each (K,), in units of σv."""
    count = 1 + sum(name.startswith("logit_") for name in at)
    # A sum of products, unlike a stack, has derivatives that XLA fuses into one loop.
    logits, shifts, log_ratios = (
        sum((at[f"{trait}_{k}"] * np.eye(count)[k] for k in range(1, count)), jnp.zeros(count)) for trait in TRAITS
    )
    log_weights = jax.nn.log_softmax(logits)
    return log_weights, shifts - jnp.exp(log_weights) @ shifts, log_ratios


def components(at: Scalars) -> tuple[Array, Scalars]:
    """The log weights (K,) and the normal model's indices, with one `theta` and `log_sigma_v` a component."""
    log_weights, means, log_ratios = shape(at)
    moved = {"theta": at["theta"] + jnp.exp(at["log_sigma_v"]) * means, "log_sigma_v": at["log_sigma_v"] + log_ratios}
    return log_weights, {**at, **moved}


def mixture_seen_row(at: Scalars, row: Scalars) -> Array:
    log_weights, each = components(at)
    return jax.nn.logsumexp(log_weights + seen_row(each, row))


def mixture_hidden_row(at: Scalars, row: Scalars) -> Array:
    log_weights, each = components(at)
    return jax.nn.logsumexp(log_weights + hidden_row(each, row))
