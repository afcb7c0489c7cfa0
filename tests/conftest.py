import os

# Tests run in several processes, which spinning BLAS threads would only slow down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
