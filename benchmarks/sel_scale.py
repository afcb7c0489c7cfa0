"""Times `sel` with default options on large samples, beside PyFixest's complete-case 2SLS, and checks its anchors."""

import sys
from timeit import timeit

import numpy as np
from sel_coverage import simulate
from timing import in_new_process, machine, peak_gigabytes

import censjax as cj

COMPLETE, INCOMPLETE = "none, heteroskedastic", "Z, linear"
CASES = [
    (5000, 8, INCOMPLETE),
    (100_000, 8, INCOMPLETE),
    (1_000_000, 8, INCOMPLETE),
    (1_000_000, 8, COMPLETE),
    (1_000_000, 50, INCOMPLETE),
    (1_000_000, 0, INCOMPLETE),
]


def beside_pyfixest(rows: int, controls: int, design: str, repeats: int = 5) -> str:
    """The best times of PyFixest, the fit, and the fit with its summary, which are run in turn."""
    import pyfixest

    frame = simulate(np.random.default_rng(0), rows, controls, design)
    terms = " + ".join(["1", *frame.columns[3:]])
    works = (
        lambda: pyfixest.feols(f"y ~ {terms} | z ~ x", frame, vcov="hetero").se(),
        lambda: cj.sel(f"y ~ {terms} + [z ~ x]", frame).bse,
        lambda: cj.sel(f"y ~ {terms} + [z ~ x]", frame).summary(),
    )
    peer, fit, summary = np.min([[timeit(work, number=1) for work in works] for _ in range(repeats + 1)], axis=0)
    ratios = f"{fit / peer:.2f}x and {summary / peer:.2f}x"
    return f"PyFixest {peer:.3f} s, sel {fit:.3f} s, with its summary {summary:.3f} s: {ratios}"


def main() -> None:
    if len(sys.argv) > 1:
        frame = simulate(np.random.default_rng(0), int(sys.argv[1]), 0, COMPLETE)
        cj.sel("y ~ [z ~ x]", frame)
        print(f"{peak_gigabytes():.2f}")
        return
    print(machine())
    # This comes first, because a new process inherits its parent's peak.
    print(f"10,000,000 rows, one instrument: peak {in_new_process(__file__, '10000000')} GB")
    for rows, controls, design in CASES:
        print(
            f"{rows:,} rows, {controls} controls, response {design}: {beside_pyfixest(rows, controls, design)}",
            flush=True,
        )

    gaps = []
    for seed, rows in enumerate([3000, 3000, 8000, 8000, 20_000, 20_000]):
        frame = simulate(np.random.default_rng(seed), rows, 0, (COMPLETE, INCOMPLETE)[seed % 2])
        anchored, exact = cj.sel("y ~ [z ~ x]", frame), cj.sel("y ~ [z ~ x]", frame, anchors=None)
        gaps.append(((anchored.params - exact.params) / exact.bse).abs().max())
    print(f"Anchored against exact, 3,000 to 20,000 rows: at most {max(gaps):.4f} standard errors")


if __name__ == "__main__":
    main()
