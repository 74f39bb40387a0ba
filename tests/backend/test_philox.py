import numpy as np
import pytest
from scipy import stats

from knn_xp.backend import Context, philox


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known-answer vectors published with Random123
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_published_vectors(be, counter, key, expected):
    words = philox.philox(tuple(be.array([word], np.uint64) for word in counter), key)
    assert tuple(be.host(word).item() for word in words) == expected


@pytest.mark.parametrize(("normal", "law"), [(False, "uniform"), (True, "norm")])
def test_draws_follow_their_law_and_are_independent(normal, law):
    values = philox.fill(philox.Request(1, 0, np.arange(20_000), 4, normal, 0.0, 1.0), Context.of())
    assert stats.kstest(values.ravel(), law).pvalue > 1e-3
    neighbours = np.hstack([values[:-1], values[1:]]) ** 2
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(8)).max() < 0.03
