from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gamma_hloc import Matcher

GPU = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.skipif(GPU == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"precision": "float32"}, {"precision": "float16"}, {"batch": 1}], ids=str)
def test_matches_are_accurate_and_deterministic_across_threads(scene, options):
    matcher = Matcher(device="cuda", size=400, **options)

    def match(pair):
        return matcher(*(scene.images / name for name in pair))

    first = [match(pair) for pair in scene.pairs[:3]]
    for pair, matches in zip(scene.pairs, first, strict=False):
        assert len(matches) > 200
        assert np.median(scene.compute_errors(pair, matches.xy0, matches.xy1)) < 0.3
    with ThreadPoolExecutor(4) as pool:
        for repeated, matches in zip(pool.map(match, scene.pairs[:3] * 4), first * 4, strict=True):
            np.testing.assert_array_equal(repeated.to_table(), matches.to_table())
