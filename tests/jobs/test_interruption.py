"""Real kills, full disks, concurrent jobs and shards. Each job runs in a process of its own."""

import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
from dataclasses import replace

import pytest
from support import SMALL_FLAGS, TORCHRUN_ARGUMENTS, assert_same_files, make_job, run_cli, run_python

from gamma_hloc.jobs.driver import run_job

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def run_until(
    arguments, target=None, call=0, signal_number=signal.SIGKILL, max_file_bytes=None, environment=(), stderr_path=None
):
    """In the child: run the command, and send itself the signal just before the given call of `target`."""
    from gamma_hloc.jobs import journal

    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    journal._COMMIT_SECONDS = 0
    if max_file_bytes:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if stderr_path:
        os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if target:
        owner, name = target.rsplit(".", 1)
        original, calls = getattr(pkgutil.resolve_name(owner), name), []

        def count_and_call(*args, **kwargs):
            calls.append(None)
            if len(calls) == call:
                os.kill(os.getpid(), signal_number)
            return original(*args, **kwargs)

        setattr(pkgutil.resolve_name(owner), name, count_and_call)
    sys.exit(run_cli(*arguments))


@pytest.fixture
def job(scene, tmp_path):
    return make_job(scene.images, scene.pairs, tmp_path / "out")


def start_job(job, **options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gamma_hloc.jobs.driver"])
    arguments = ["match", job.images, "--output", job.matches.parent, *SMALL_FLAGS]
    process = context.Process(target=run_until, args=(arguments,), kwargs=options)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(200)
    return process.exitcode


def assert_no_scratch_files(job):
    names = {path.name for path in job.matches.parent.iterdir() if path.suffix != ".lock"}
    assert names == {"features.h5", "matches.h5", "matches.pairs.txt"}


def test_job_killed_at_every_stage(job, completed_job):
    stages = [
        ("gamma_hloc.matching.matcher.Matcher.match", 4),
        ("gamma_hloc.jobs.journal.Journal.put", 5),
        ("gamma_hloc.tracks.builder.TrackBuilder._visit", 3),
        ("gamma_hloc.io.h5.write_pair", 6),
        ("pathlib.Path.replace", 1),  # before the commit
        ("pathlib.Path.replace", 3),  # between the two files
        ("shutil.rmtree", 1),
    ]
    for target, call in stages:
        assert wait_for_exit_code(start_job(job, target=target, call=call)) == -signal.SIGKILL, target
    assert wait_for_exit_code(start_job(job)) == 0
    assert_same_files(job, completed_job)
    assert_no_scratch_files(job)


def test_extension_killed_between_the_two_files(scene, job, matcher, tmp_path):
    run_job(replace(job, pairs=scene.pairs[::2]), matcher)
    expected = make_job(scene.images, scene.pairs, shutil.copytree(job.matches.parent, tmp_path / "expected"))
    run_job(expected, matcher)
    assert wait_for_exit_code(start_job(job, target="pathlib.Path.replace", call=3)) == -signal.SIGKILL
    assert wait_for_exit_code(start_job(job)) == 0
    assert_same_files(job, expected)
    assert_no_scratch_files(job)


def test_ctrl_c_keeps_the_completed_pairs(job, completed_job, matcher, monkeypatch):
    target = "gamma_hloc.jobs.match_provider.JobMatchProvider.save_matches"
    assert wait_for_exit_code(start_job(job, target=target, call=7, signal_number=signal.SIGINT)) == 130
    calls, match = [], matcher.match
    monkeypatch.setattr(matcher, "match", lambda *features: calls.append(None) or match(*features))
    run_job(job, matcher)
    assert len(calls) == 4
    assert_same_files(job, completed_job)


def test_full_disk_is_reported_in_one_line_and_loses_nothing(job, completed_job, tmp_path):
    def assert_one_line_error(expected):
        process = start_job(job, max_file_bytes=100_000, stderr_path=tmp_path / "stderr.txt")
        assert wait_for_exit_code(process) == 1
        *progress_lines, error = (tmp_path / "stderr.txt").read_text().splitlines()
        assert not any("Traceback" in line for line in progress_lines)
        assert error.startswith("gamma-hloc: error:")
        assert expected in error

    assert_one_line_error("cannot save work in")
    assert wait_for_exit_code(start_job(job, target="gamma_hloc.io.h5.write_pair", call=1)) == -signal.SIGKILL
    assert_one_line_error(f"cannot write {job.features}")
    assert not job.matches.exists()
    assert wait_for_exit_code(start_job(job)) == 0
    assert_same_files(job, completed_job)


def test_two_jobs_on_one_output(job, completed_job):
    assert [wait_for_exit_code(process) for process in [start_job(job), start_job(job)]] == [0, 0]
    assert_same_files(job, completed_job)


def test_shards_merge_to_one_result_after_one_is_killed(job, completed_job):
    first, second = ({"RANK": rank, "WORLD_SIZE": "2"} for rank in "01")
    processes = (
        start_job(job, environment=first),
        start_job(job, environment=second, target="gamma_hloc.io.h5.serialize_matches", call=3),
    )
    assert [wait_for_exit_code(process) for process in processes] == [0, -signal.SIGKILL]
    assert not job.matches.exists()
    assert wait_for_exit_code(start_job(job, environment=second)) == 0
    assert_same_files(job, completed_job)


def test_torchrun(job, completed_job):
    run_python(
        *TORCHRUN_ARGUMENTS, "-m", "gamma_hloc", "match", job.images, "--output", job.matches.parent, *SMALL_FLAGS
    )
    assert_same_files(job, completed_job)
