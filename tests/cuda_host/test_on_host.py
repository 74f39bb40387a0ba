"""The conformance suite and the tests of each algorithm, with the CUDA kernels run on the host."""

import pytest

from tests.kernels import test_knn_rules as knn_rules
from tests.kernels.cuda.test_algorithms import *  # noqa: F403
from tests.kernels.test_conformance import *  # noqa: F403
from tests.kernels.test_knn_rules import (  # noqa: F401
    test_votes,
    test_weights,
)
from tests.studies.resampling.test_resample import (  # noqa: F401
    test_a_short_order_is_extended_and_tiles_change_nothing,
    test_long_ties_are_shared_as_in_a_refit,
)

pytestmark = [pytest.mark.cuda_host, pytest.mark.default_cases(1)]


@pytest.fixture
def cuda(be):
    return be


@pytest.mark.parametrize("seed", range(0, 80, 7))
def test_some_random_studies(be, seed):
    """Each compiles a variant of its own. The mock devices run them all."""
    knn_rules.test_random_studies(be, seed)
