"""Files that earlier commits wrote must open completely. None of these tests depends on the default weights."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import make_job, read_h5_datasets, run_cli

from gamma_hloc.io import h5
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.jobs.plan import make_plan
from gamma_hloc.network.weights import load_network
from gamma_hloc.training.config import read_config
from gamma_hloc.training.trainer import TrainingState

CPU = torch.device("cpu")


@pytest.fixture
def manifest(stored_outputs):
    values = json.loads((stored_outputs / "manifest.json").read_text())
    return values | {"pairs": [tuple(pair) for pair in values["pairs"]]}


def test_h5_files_open_with_every_pair_and_keypoint(stored_outputs, manifest):
    features_path, matches_path = (stored_outputs / f"completed/{name}.h5" for name in ("features", "matches"))
    with h5.open_for_reading(features_path) as features, h5.open_for_reading(matches_path) as matches:
        assert h5.read_header(features)["match_files"] == ["matches.h5"]
        assert h5.read_header(matches)["conf"]["size"] == 192
        records, has_foreign_groups = h5.read_records(matches)
        assert not has_foreign_groups
        assert {(x.name0, x.name1, x.max_kps) for x in records.values()} == {(*x, 8192) for x in manifest["pairs"]}
        for pair in manifest["pairs"]:
            indices, dense = h5.read_matches(matches, pair), h5.read_dense_matches(matches, pair)
            xy0, xy1 = (h5.read_keypoints(features, name)[indices[:, side]] for side, name in enumerate(pair))
            index, predicted = (dense if pair[0] < pair[1] else dense.swap_images()).transfer_points(xy0, 6)
            assert len(index) > 40
            assert np.median(np.linalg.norm(predicted.xy1 - xy1[index], axis=1)) < 0.5


def test_a_completed_job_has_nothing_left_to_match(stored_outputs, manifest):
    job = make_job(stored_outputs / "images", manifest["pairs"], stored_outputs / "completed")
    assert not make_plan(job, manifest["job_digest"]).input_digests


def test_the_journal_of_an_interrupted_job_holds_every_pair(stored_outputs, manifest):
    job = make_job(stored_outputs / "images", manifest["pairs"], stored_outputs / "interrupted")
    expected = read_h5_datasets(stored_outputs / "completed/matches.h5")
    keys = make_plan(job, manifest["job_digest"]).input_digests
    assert keys.keys() == set(job.pairs)
    with Journal(job.journal_directory) as journal:
        for pair, key in keys.items():
            matches, group = h5.deserialize_matches(journal.get(key)), h5.get_group_name(pair)
            np.testing.assert_array_equal(matches.confidence, expected[f"{group}/scores"])
            np.testing.assert_array_equal(matches.xy0, expected[f"{group}/keypoints{int(pair[0] > pair[1])}"])


def test_weights_load_with_their_names_and_parameter_order(stored_outputs, manifest):
    path = stored_outputs / "run/weights.safetensors"
    network = load_network(path)
    assert network.config == read_config(stored_outputs / "recipe.toml").network
    assert [name for name, _ in network.named_parameters()] == manifest["parameter_names"]
    torch.testing.assert_close(network.state_dict(), safetensors.torch.load_file(path), check_dtype=False)


def test_a_training_state_loads_completely_and_resumes(stored_outputs):
    recipe, directory = stored_outputs / "recipe.toml", stored_outputs / "run"
    stored, state = torch.load(directory / "state.pt"), TrainingState(read_config(recipe), directory, CPU)
    assert (state.step, state.seconds) == (1, stored["seconds"])
    torch.testing.assert_close(state.network.state_dict(), stored["network"], rtol=0, atol=0)
    for loaded, expected in zip(state.optimizer.state_dict(), stored["optimizer"], strict=True):
        torch.testing.assert_close(loaded["state"], expected["state"], rtol=0, atol=0)
    assert run_cli("train", recipe, "--data", stored_outputs / "images", "--output", directory, "--device", "cpu") == 0
    assert torch.load(directory / "state.pt")["step"] == 3


def test_a_training_state_resumes_after_a_config_field_is_added(stored_outputs):
    directory = stored_outputs / "run"
    stored = torch.load(directory / "state.pt")
    del stored["network_config"]["window"]  # as if the field had not existed
    torch.save(stored, directory / "state.pt")
    config = read_config(stored_outputs / "recipe.toml", ("network.window=7",))
    for _ in range(2):
        state = TrainingState(config, directory, CPU)
        assert (state.step, state.network.config.window) == (1, 5)
        state.save()
