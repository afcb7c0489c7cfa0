"""Times `sel` with default options on large samples, beside linearmodels' 2SLS, and checks its anchors."""

import sys

import numpy as np
from sel_coverage import simulate
from timing import best_time, in_new_process, machine, peak_gigabytes

import censjax as cj

COMPLETE, INCOMPLETE = "none, heteroskedastic", "Z, linear"


def timed(rows: int, controls: int, design: str, repeats: int = 2) -> float:
    frame = simulate(np.random.default_rng(0), rows, controls, design)
    formula = "y ~ [z ~ x]" + "".join(f" + {name}" for name in frame.columns[3:])
    return best_time(lambda: cj.sel(formula, frame), repeats)[0]


def main() -> None:
    if len(sys.argv) > 1:
        frame = simulate(np.random.default_rng(0), int(sys.argv[1]), 0, COMPLETE)
        cj.sel("y ~ [z ~ x]", frame)
        print(f"{peak_gigabytes():.2f}")
        return
    from linearmodels import IV2SLS

    print(machine())
    frame = simulate(np.random.default_rng(0), 1_000_000, 0, COMPLETE)
    two_stage, _ = best_time(lambda: IV2SLS.from_formula("y ~ 1 + [z ~ x]", frame).fit().std_errors)
    print(f"1,000,000 rows, one instrument: linearmodels {two_stage:.2f} s")
    for design in (COMPLETE, INCOMPLETE):
        seconds = timed(1_000_000, 0, design)
        print(f"  sel, response: {design:22} {seconds:.2f} s, {seconds / two_stage:.2f} of that")
    small, large = timed(100_000, 8, INCOMPLETE), timed(1_000_000, 8, INCOMPLETE, 1)
    print(
        f"8 controls, missing outcomes: 100,000 rows {small:.2f} s, 1,000,000 rows {large:.2f} s ({large / small:.1f}x)"
    )
    print(f"10,000,000 rows, one instrument: peak {in_new_process(__file__, '10000000')} GB")

    gaps = []
    for seed, rows in enumerate([3000, 3000, 8000, 8000, 20_000, 20_000]):
        frame = simulate(np.random.default_rng(seed), rows, 0, (COMPLETE, INCOMPLETE)[seed % 2])
        anchored, exact = cj.sel("y ~ [z ~ x]", frame), cj.sel("y ~ [z ~ x]", frame, anchors=None)
        gaps.append(((anchored.params - exact.params) / exact.bse).abs().max())
    print(f"Anchored against exact, 3,000 to 20,000 rows: at most {max(gaps):.4f} standard errors")


if __name__ == "__main__":
    main()
