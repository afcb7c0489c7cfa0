"""Writes data/design_reference.json from PyFixest and from R's survey, fixest, survival, mice and mitml.

From the tests folder: python -m references.designs
"""

import json
import subprocess
import tempfile
from pathlib import Path

import pyfixest as pf
from design_samples import imputed_frame, panel_frame, replicate_frame

HERE = Path(__file__).parent


def from_r():
    with tempfile.TemporaryDirectory() as folder:
        replicate_frame().to_csv(f"{folder}/survey.csv", index=False)
        panel_frame().to_csv(f"{folder}/panel.csv", index=False)
        imputed_frame().to_csv(f"{folder}/imputed.csv", index=False)
        done = subprocess.run(["Rscript", HERE / "designs.R"], cwd=folder, stdout=subprocess.PIPE, check=True)
    return {answer.pop("name"): answer for answer in map(json.loads, done.stdout.splitlines())}


def from_pyfixest():
    panel = panel_frame()
    seen, two = panel[panel["x"] < 1], {"CRV1": "person + firm"}
    fits = {
        "two ways": pf.feols("y ~ x + w", seen, vcov=two, weights="wt"),
        "two ways, 2sls": pf.feols("r ~ w | q ~ z", panel, vcov=two),
    }
    return {
        name: {"terms": list(fit.coef().index), "estimates": list(fit.coef()), "errors": list(fit.se())}
        | {"df": int(fit._df_t), "rows": int(fit._N)}
        for name, fit in fits.items()
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in (from_r() | from_pyfixest()).items())
    (HERE.parent / "data/design_reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
