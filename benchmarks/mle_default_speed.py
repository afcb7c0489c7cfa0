"""Times the default fit beside the normal one, from a DataFrame to standard errors, after compilation."""

import argparse
from functools import partial

from mle_speed import simulate
from timing import best_time, machine

import censjax as cj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    print(f"{rows:,} rows. {machine()}")
    print("| Model | Controls | Normal | Default | Ratio |\n" + "|---" * 5 + "|")
    for mixed in (False, True):
        for controls in (2, 9):
            frame = simulate(rows, controls, independent=mixed)
            formula = f"y ~ cens(x, lower=0, mixed={mixed}) + " + " + ".join(frame.columns[2:])
            normal, auto = (best_time(partial(cj.mle, formula, frame, dist=dist), 5)[0] for dist in ("normal", "auto"))
            model = "mixed" if mixed else "bound"
            print(f"| {model} | {controls} | {normal:.3f} s | {auto:.3f} s | {auto / normal:.1f} |")


if __name__ == "__main__":
    main()
