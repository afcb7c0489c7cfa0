"""`load`: reopens a fit that was saved."""

from os import PathLike
from pathlib import Path

from censjax.errors import CensjaxError, DataError
from censjax.inputs.censored.regressors import CensoredRegressors
from censjax.inputs.moments.regressors import LinearRegressors
from censjax.results.censored.saved import PackedMeans
from censjax.results.moments.ratios import Ratios
from censjax.results.pooled import RubinsRules
from censjax.results.saved import SavedResult

_KINDS = (Ratios, RubinsRules, CensoredRegressors, LinearRegressors, PackedMeans)
# The covariance of the largest model takes a tenth of this.
_MOST_BYTES = 2**30


def load(path: str | PathLike) -> SavedResult:
    """Read a file that `fit.save` wrote, in this release or any earlier one.

    The file holds no code. Its formula may use only columns, arithmetic and the listed functions, and sees none of
    your variables.
    """
    try:
        if (file := Path(path).expanduser()).stat().st_size > _MOST_BYTES:
            raise DataError("It is too large to be a saved fit.")
        fit = SavedResult.read(file.read_text(encoding="utf-8"), _KINDS)
        # This reads most of the record, so that damage shows now.
        fit.summary()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except CensjaxError as error:
        raise type(error)(f"Cannot load {path}. {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged, or is no saved fit ({type(error).__name__}: {error}).") from error
    return fit
