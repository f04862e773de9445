import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_cli, write_megadepth

from gamma_hloc import InputError
from gamma_hloc.datasets.image_dataset import ImageDataset
from gamma_hloc.datasets.photometric import augment_photometric
from gamma_hloc.geometry.projective import is_inside_image, sample_image
from gamma_hloc.training.batches import create_sources, sample_batch
from gamma_hloc.training.config import DataConfig, Mix

CPU = torch.device("cpu")


@pytest.mark.parametrize("source", list(vars(Mix())))
def test_every_source_gives_true_correspondences(training_data, source):
    config = DataConfig(size=192, mix=Mix(**{source: 1}), megadepth=str(training_data / "mega"))
    pairs = create_sources(ImageDataset([training_data], CPU), config, validation=False)[source](
        np.random.default_rng(0), 4
    )
    assert len(pairs.metadata) == len(pairs.flow) == 4
    for image0, image1, flow in zip(pairs.images0, pairs.images1, pairs.flow, strict=True):
        known = is_inside_image(flow, width=192, height=192)
        gradients0 = (
            image0[1, ::2, ::2].diff().sign()
        )  # lighting changes the intensity, but not the sign of its gradient
        correlations = [
            (gradients0 * sample_image(image1, flow + torch.tensor(shift))[1].diff().sign())[known[:, 1:]].mean()
            for shift in ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
        ]
        assert known.sum() > 500
        assert np.argmax(correlations) == 0


def test_held_out_directories_and_test_scenes_are_excluded(scene, training_data, tmp_path):
    config = DataConfig(mix=Mix(warps=1), held_out=("held",))
    for validation in (False, True):
        directories = create_sources(ImageDataset([training_data], CPU), config, validation)["warps"].directories
        assert {"/held/" in names[0] for names in directories} == {validation}
    write_megadepth(scene, tmp_path / "index/scene_info_0.1_0.7/0015_0.1_0.3.npz", tmp_path / "train")
    with pytest.raises(InputError, match="no training scene"):
        create_sources(
            ImageDataset([training_data], CPU), DataConfig(mix=Mix(megadepth=1), megadepth=str(tmp_path)), False
        )


@given(st.integers(0, 999), st.booleans())
def test_photometric_augmentation_is_per_image_and_in_range(seed, color):
    rng = np.random.default_rng(seed)
    image = torch.from_numpy(rng.random((1, 3, 32, 32), np.float32) * rng.integers(2, size=(1, 1, 1, 32)))
    augmented = augment_photometric(rng, image.float().expand(3, -1, -1, -1), rng.uniform(0.3, 1, 3), color)
    assert augmented.shape == (3, 3 if color else 1, 32, 32)
    assert 0 <= augmented.min() <= augmented.max() <= 1
    assert len(augmented.unique(dim=0)) == 3


def test_batch_generation_never_synchronizes(training_data, monkeypatch):
    cpu_generator = torch.Generator()  # the meta device has no generator of its own
    monkeypatch.setattr(torch, "Generator", type("Generator", (), {"__new__": lambda *_: cpu_generator}))
    dataset, config = (
        ImageDataset([training_data], CPU),
        DataConfig(size=64, mix=Mix(warps=1, rooms=1, aligned=1, multiview=1)),
    )
    dataset.device = torch.device("meta")  # its tensors have no values, so any synchronization raises
    batch = sample_batch(np.random.default_rng(0), create_sources(dataset, config, False), config, 24, False)
    assert {x.device.type for x in vars(batch).values()} == {"meta"}
    assert batch.images.shape == (48, 1, 64, 64)


def test_packed_labels_are_a_subset_with_the_same_coverage(training_data, tmp_path):
    assert run_cli("pack", training_data, "--output", tmp_path / "data.zip") == 0
    original, packed = (
        np.load(x.open(x.label_names[0]))
        for x in (ImageDataset([y], CPU) for y in (training_data, tmp_path / "data.zip"))
    )
    all_matches, kept = (torch.tensor(x["matches"][: x["counts"][0]] / 2**16) for x in (original, packed))
    assert packed["counts"].sum() == len(packed["matches"]) < len(original["matches"])
    assert torch.cdist(kept, all_matches).amin(1).max() < 1e-6
    assert torch.cdist(all_matches[:, :2], kept[:, :2]).amin(1).max() < 0.01
