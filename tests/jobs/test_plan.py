"""Planning, which needs no network."""

import shutil
from dataclasses import replace

import h5py
import pytest
from support import make_job, run_cli

from gamma_hloc import InputError
from gamma_hloc.io.h5 import Record
from gamma_hloc.jobs.plan import PairStatus, classify_pair, find_stale_pairs, make_plan

KEYPOINT_DIGESTS = {"a": "A", "b": "B", "c": "C"}


@pytest.fixture
def job(completed_job, images, tmp_path):
    return make_job(images, completed_job.pairs, shutil.copytree(completed_job.matches.parent, tmp_path / "out"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (None, PairStatus.NEW),
        (Record("b", "a", "current", "BA", 8), PairStatus.CURRENT),
        (Record("a", "b", "current", "AX", 8), PairStatus.REASSIGN),
        (Record("a", "b", "other", "AB", 8), PairStatus.CONFLICT),
    ],
)
def test_classify_pair(record, expected):
    assert classify_pair(record, "current", KEYPOINT_DIGESTS) is expected


def test_find_stale_pairs():
    current, changed, rebuilt = (
        Record(*pair, "", digest, 8) for pair, digest in (("ab", "AB"), ("ba", "XA"), ("bc", "BC"))
    )
    assert find_stale_pairs([rebuilt, current, changed], KEYPOINT_DIGESTS, {"c"}) == [changed, rebuilt]


def test_overwrite_rebuilds_only_without_other_pairs(job, matcher):
    assert make_plan(replace(job, overwrite=True), matcher.digest).rebuild
    plan = make_plan(replace(job, pairs=job.pairs[:1], overwrite=True), matcher.digest)
    assert (plan.rebuild, plan.unmatched_pairs, plan.tracks.extendable) == (False, job.pairs[:1], ())


def test_missing_features_are_reassigned_without_matching(job, matcher):
    job.features.unlink()
    plan = make_plan(replace(job, pairs=job.pairs[:1]), matcher.digest)
    assert (sorted(plan.input_digests), plan.unmatched_pairs) == (job.pairs, [])


@pytest.mark.parametrize("kind", ["map", "unquantized queries", "other match file"])
def test_only_a_map_is_extendable(scene, job, matcher, kind):
    with h5py.File(job.matches, "a") as file:
        del file["/".join(job.pairs[0])]
    changes = {"unquantized queries": {"max_kps": None}, "other match file": {"matches": job.matches.with_name("b.h5")}}
    plan = make_plan(replace(job, pairs=job.pairs[:1], **changes.get(kind, {})), matcher.digest)
    assert sorted(plan.tracks.extendable) == (scene.names if kind == "map" else [])


def test_pair_of_another_program_is_a_conflict(scene, tmp_path):
    job = make_job(scene.images, scene.pairs, tmp_path)
    with h5py.File(job.matches, "w") as file:
        file["view1.png/view0.png/matches0"] = [0]
    with pytest.raises(InputError, match=r"holds the pair view0\.png view1\.png"):
        make_plan(job, "settings")


@pytest.mark.parametrize(
    ("rank", "world_size"), [("2", "2"), ("-1", "2"), ("0", "0"), ("1", ""), ("", "2"), ("a", "2")]
)
def test_rank_outside_world_size_is_refused(scene, tmp_path, monkeypatch, capsys, rank, world_size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert run_cli("match", scene.images, "--output", tmp_path / "out") == 1
    assert "RANK" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
