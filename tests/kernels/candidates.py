"""Running the Triton kernels with block sizes of one's choice, and not the tuner's."""

from contextlib import contextmanager
from unittest.mock import patch

from turnout.kernels.gpu import tuning

TABLES = (tuning.GEMM, tuning.GEMM_WITH_SUMS, tuning.GEMM_TN)
MOST_CANDIDATES = max(len(candidates) for table in TABLES for candidates in table.values())


@contextmanager
def only_candidate(number):
    with patch.object(tuning, "_worth_trying", lambda candidates, _: (candidates[number % len(candidates)],)):
        yield
