"""SEL's reference cases, which the R package smoothemplik computed, and simulated samples."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
from samples import DATA

REFERENCE = json.loads((DATA / "sel_reference.json").read_text())


def linear(t, row):
    return row["y"] - t[0] - t[1] * row["z"]


def exponential(t, row):
    return row["y"] - jnp.exp(t[0] + t[1] * row["x1"] + t[2] * row["x2"])


def mean_and_variance(t, row):
    residual = row["y"] - t[0] - t[1] * row["x"]
    return jnp.array([residual, residual**2 - jnp.exp(t[2] + t[3] * row["x"])])


MOMENTS = {
    "a_linear_iv_gaussian": linear,
    "a_linear_iv_epanechnikov": linear,
    "b_exp_mean": exponential,
    "c_two_moments": mean_and_variance,
}


def reference_case(name):
    case = REFERENCE["cases"][name]
    return case, pd.read_csv(DATA / case["csv"])


def columns(frame):
    return {name: frame[name].to_numpy(dtype=float) for name in frame}


def iv_frame(n=600, seed=0, controls=0, response=None):
    """y = 1 + z + 0.5 Σ w + u, with x an instrument for z. `response` maps the frame to the chance of seeing y."""
    rng = np.random.default_rng(seed)
    x, (v, e), w = rng.random(n), rng.normal(size=(2, n)), rng.normal(size=(controls, n))
    z = 1 + 3 * x + 0.3 * w.sum(axis=0) + v
    y = 1 + z + 0.5 * w.sum(axis=0) + (0.6 * v + 0.8 * e) * (x + 0.4)
    frame = pd.DataFrame({"y": y, "z": z, "x": x} | {f"w{i}": column for i, column in enumerate(w)})
    return frame if response is None else frame.assign(y=frame["y"].where(rng.random(n) < response(frame)))
