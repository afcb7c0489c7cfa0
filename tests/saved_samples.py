"""Fits of every kind that can be saved, and what is asked of them afterwards.

To add files of a new format, from the tests folder: python -m saved_samples. Those of older formats must never change.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import censjax as cj
from censjax.results.saved import FORMAT

FOLDER = Path(__file__).parent / "data/saved"
TOP = 1.25


def sample(seed=0, rows=400):
    rng = np.random.default_rng(seed)
    w, v, e, z = rng.normal(size=(4, rows))
    x, lod = 0.5 * w + 0.4 * z + v, rng.choice([0.4, 0.7], rows)
    columns = {"w": w, "z": z, "x": x, "lod": lod, "lead": np.maximum(np.exp(x), lod), "y": x + w + e}
    columns |= {"lo": np.floor(x), "hi": np.floor(x) + 1, "skewed": np.where(z > 0.6, 3 + v, 0.5 * v)}
    columns |= {
        "g": rng.choice(["1", "b", "é"], rows),
        "age": rng.uniform(20, 80, rows),
        "years": rng.uniform(1, 3, rows),
    }
    columns |= {"case": 1.0 * (x + rng.logistic(size=rows) > 0), "count": rng.poisson(np.exp(0.3 * x))}
    return pd.DataFrame(
        columns | {"psu": np.arange(rows) % 20, "gappy": np.where(rng.random(rows) < 0.8, x + w + e, -9)}
    )


LEAD = "log(cens(lead, lower=lod))"
FITS = {
    "default": lambda data: cj.mle(f"y ~ {LEAD} * g + w", data, cluster="psu"),
    "curves": lambda data: cj.ols(
        "y ~ cr(cens(x, upper=TOP), df=3, constraints='center') + bs(age, df=4, lower_bound=0, upper_bound=99)"
        " + poly(w, 2) + scale(z) + I((years - years.mean()) ** 2) + C(g, contr.treatment('b'))",
        data,
    ),
    "mixture": lambda data: cj.mle("y ~ cens(skewed, upper=3.5) + w", data, dist="mixture", components=2),
    "rate": lambda data: cj.mle("count ~ x + w", data, family="poisson", offset="log(years)"),
    "quantile": lambda data: cj.mle("cens(y, lower=-1) ~ x + w", data),
    "brackets": lambda data: cj.mle("y ~ interval(lo, hi) + w", data),
    "weak": lambda data: cj.sel("gappy ~ w + g + [x ~ I(z + 3 * years)]", data, missing_codes={"gappy": (-9,)}),
    "pooled": lambda data: cj.pool(cj.ols("y ~ x + w + g", data.assign(y=sample(seed)["y"])) for seed in range(3)),
}


def answers(fit, new):
    """Everything that a loaded fit promises, as numbers and text."""
    frames = {
        "tidy": fit.tidy(0.1),
        "contrast": fit.contrast(dict.fromkeys(fit.params.index[:2], 1)),
        "predict": fit.predict(new, interval=True),
        "residuals": fit.residuals(new),
        "curve": fit.dose_response("w").iloc[::25].reset_index(),
    }
    found = {name: frame.to_numpy().tolist() for name, frame in frames.items()}
    return found | {"joint": fit.wald_test(list(fit.params.index[:2])).pvalue}


if __name__ == "__main__":
    new, expected = sample(9, 12).round(3), {}
    for name, estimator in FITS.items():
        (fit := estimator(sample())).save(FOLDER / f"{FORMAT}-{name}.json")
        expected[name] = answers(fit, new) | {"facts": fit.facts()}
    (FOLDER / f"{FORMAT}.expected.json").write_text(json.dumps({"new": new.to_dict("list"), "fits": expected}) + "\n")
