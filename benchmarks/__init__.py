"""Measurements. Run each from the repository's root, as ``python -m benchmarks.NAME``."""

import os

# A second thread only competes with the other runs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
