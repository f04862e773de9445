import numpy as np
import pytest
import torch
from support import SMALL_OPTIONS
from torch.nn import functional as F

from gamma_hloc.adapters.kornia import KorniaMatcher


def test_kornia_module_takes_batches_and_masks(scene):
    from kornia.feature import LoFTR

    pairs = scene.pairs[0], scene.pairs[-1]
    data = {}
    for side in range(2):
        images = torch.stack([torch.tensor(scene.views[pair[side]].pixels[None, ..., 1]) / 255 for pair in pairs])
        data[f"image{side}"], data[f"mask{side}"] = (
            F.pad(images, (0, 0, 0, 96)),
            F.pad(torch.ones(2, 304, 400), (0, 0, 0, 96)),
        )
    data["mask0"][1, :, 200:] = 0
    outputs = KorniaMatcher(**SMALL_OPTIONS).eval().to("cpu")(data)
    loftr_outputs = LoFTR(None).eval()({name: x[..., :64, :64] for name, x in data.items()})
    assert {name: (x.ndim, x.dtype) for name, x in outputs.items()} == {
        name: (x.ndim, x.dtype) for name, x in loftr_outputs.items()
    }
    for index, pair in enumerate(pairs):
        xy0, xy1 = (outputs[name][outputs["batch_indexes"] == index].numpy() for name in ("keypoints0", "keypoints1"))
        assert len(xy0) > 200
        assert np.median(scene.compute_errors(pair, xy0, xy1)) < 0.3
        assert (xy0.max(0) < (200 if index else 400, 304)).all()


def test_vismatch_matcher(scene):
    pytest.importorskip("vismatch", reason="vismatch is not installed")
    from gamma_hloc.adapters.vismatch import VismatchMatcher

    matcher = VismatchMatcher(ransac_iters=100, **SMALL_OPTIONS)
    outputs = matcher(*(matcher.load_image(scene.images / name) for name in scene.pairs[0]))
    assert outputs["num_inliers"] > 100
    assert np.median(scene.compute_errors(scene.pairs[0], outputs["matched_kpts0"], outputs["matched_kpts1"])) < 0.3
