"""Times the bound-only normal MLE beside R's lm and survreg, which give the same estimate."""

import argparse

from mle_speed import simulate
from timing import best_time, in_r, machine

import censjax as cj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    frame = simulate(options.rows, 9, independent=False)
    formula = "y ~ cens(x, lower=0) + " + " + ".join(frame.columns[2:])
    seconds, fit = best_time(lambda: cj.mle(formula, frame, dist="normal"))
    print(f"{options.rows:,} rows, 9 controls. {machine()}\ncensjax  {seconds:7.3f} s  {fit.params['x']:.7f}")
    if theirs := in_r(options.rscript, "survreg_fit.R", frame):
        print(f"R        {theirs[0]:7.3f} s  {theirs[1]:.7f}\ncensjax is {theirs[0] / seconds:.1f}x as fast")


if __name__ == "__main__":
    main()
