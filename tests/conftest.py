import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Tests run in several processes, which spinning BLAS threads would only slow down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Tracing makes millions of small objects, and would record pytest's deep stack for each operation.
gc.set_threshold(100_000, 20, 50)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

# The processes share what they compile, for this run only. A size limit makes JAX lock the folder.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="censjax-tests-")
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**32)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
os.environ.setdefault("CENSJAX_CACHE", str(Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "programs")))

# Most tests spend their time compiling, which is faster without the last optimisations. These files keep them.
OPTIMISED = {"core/test_normal.py", "test_laws.py", "test_mle.py", "test_sel.py"}
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


@pytest.fixture(autouse=True, scope="module")
def optimisation(request):
    import jax

    module = request.path.relative_to(Path(__file__).parent).as_posix()
    jax.config.update("jax_disable_most_optimizations", module not in OPTIMISED)
