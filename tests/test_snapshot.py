"""After an intended change of results, regenerate the snapshot with `python tests/snapshot.py`.

The tolerances allow for the rounding of other processors and library versions.
"""

import numpy as np
import pytest
import snapshot


def read_snapshot(group):
    with np.load(snapshot.SNAPSHOT_PATH) as arrays:
        return {name.split("/", 1)[1]: arrays[name] for name in arrays if name.startswith(f"{group}/")}


def test_matches_equal_the_snapshot():
    matches, expected_matches, expected_counts = snapshot.compute_matches(), *map(read_snapshot, ("matches", "counts"))
    assert matches.keys() == expected_matches.keys()
    for case, expected in expected_matches.items():
        assert len(matches[case]) == pytest.approx(expected_counts[case], rel=0.03), case
        differences = abs(expected[:, None] - matches[case]).max(2).min(1)
        assert np.mean(differences < 0.05) > 0.95, case


def test_losses_equal_the_snapshot():
    expected = {name: float(value) for name, value in read_snapshot("losses").items()}
    assert snapshot.compute_losses() == pytest.approx(expected, rel=1e-2, abs=2e-3)
