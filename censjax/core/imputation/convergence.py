"""Whether some chains have forgotten where they started."""

import numpy as np


def split_r_hat(traces: np.ndarray) -> np.ndarray:
    """(m,) Gelman and Rubin's ratio for traces (chains, sweeps, m), from the last two quarters of each chain.

    It is 1 where the quarters' means differ no more than independent draws would make them.
    """
    length = traces.shape[1] // 4
    quarters = traces[:, -2 * length :].reshape(-1, length, traces.shape[2])
    within, between = quarters.var(axis=1, ddof=1).mean(axis=0), quarters.mean(axis=1).var(axis=0, ddof=1)
    return np.sqrt(1 - 1 / length + between / np.maximum(within, 1e-24))
