"""One host of a two-host job on the loopback interface, with two devices each. It prints its results as JSON."""

import json
import sys

import jax
import numpy as np
import pandas as pd
from samples import censored_frame
from sel_samples import iv_frame

import censjax as cj


def survey_frame():
    """Sorted, so that a host or a part lacks some categories and shares some clusters with another."""
    frame = censored_frame(9000, lower=0, independent=0.1).assign(wt=np.linspace(1, 3, 9000))
    frame = frame.assign(region=np.repeat(["west", "north", "east"], 3000), psu=np.arange(9000) // 70 % 6)
    frame.loc[1000:2100, "w1"] = np.nan
    return frame.assign(stratum=np.arange(9000) // 2000)


def censored_fit(data, **options):
    formula = "y ~ cens(x, lower=0, mixed=True) + w0 + w1 + region"
    return cj.mle(formula, data, weights="wt", cluster="psu", strata="stratum", **options)


def joint_fit(data, **options):
    return cj.mle("I(y > 2) ~ cens(x, lower=0) + w0", data, family="logit", dist="normal", weights="wt", **options)


def numbers(fit):
    return [*fit.params, *fit.bse, fit.llf, fit.nobs]


def sel_fit(**options):
    return cj.sel("y ~ [z ~ x]", iv_frame(response=lambda f: 0.8), **options)


def sample_mean_runs():
    design, estimators = (lambda key: jax.random.normal(key, (9,))), {"mean": lambda sample: sample.mean()}
    return cj.monte_carlo(design, estimators, truth={"mu": 0}, reps=20, chunk=3).estimates()["mean"].tolist()


if __name__ == "__main__":
    address, host = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    own = survey_frame()[slice(0, 4000) if host == 0 else slice(4000, None)]
    results = {"mle": numbers(censored_fit(own, devices="all")), "sel": numbers(sel_fit(devices="all"))}
    results["joint"] = numbers(joint_fit(own, devices="all"))
    results["local"] = numbers(joint_fit(survey_frame(), devices="local"))
    results["runs"] = sample_mean_runs()
    try:
        censored_fit(own.assign(wt=1.0 - 2 * host), devices="all")
    except cj.DataError as error:
        results["error"] = str(error)
    print(json.dumps(pd.Series(results).to_dict()))
