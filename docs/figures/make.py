"""Draws the README's figure: python docs/figures/make.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import censjax as cj

rng = np.random.default_rng(0)
x = rng.normal(size=800)
data = {"y": x + 0.35 * rng.normal(size=len(x)), "x": x.clip(-1, 1)}
comparison = cj.compare("y ~ cens(x, lower=-1, upper=1)", data)
shown = {"limits taken\nas values": "naive", "complete cases": "complete_case", "MLE with a\nnormal law": "mle_normal"}

figure = Figure(figsize=(9, 4.2), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=(1.7, 1))
comparison["mle"].plot_expansion_bias(ax=left)
left.set(xticks=[-1, -0.5, 0, 0.5, 1], ylim=(-3.2, 3.2))
cj.plot.estimators({label: comparison[name] for label, name in shown.items()}, "x", ax=right)
right.axvline(1, color="grey", linestyle=":", label="true slope")
right.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize="small")
figure.savefig(Path(__file__).with_name("expansion_bias.png"), dpi=100)
