"""Work on a second core gives what the first would, and leaves no process behind."""

import os
import time

import pytest

from tvm_vx import parallel
from tvm_vx.parallel import Job, in_two_halves


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    monkeypatch.setattr(parallel, "_may_fork", lambda: not parallel.is_a_fork())


def test_results_keep_their_order_and_come_from_two_processes():
    results = in_two_halves([lambda at=at: (at, os.getpid()) for at in range(5)], is_worth_a_fork=True)
    assert [at for at, _ in results] == [0, 1, 2, 3, 4]
    assert len({process for _, process in results}) == 2


def test_an_error_in_the_fork_is_raised_in_the_caller():
    with pytest.raises(ZeroDivisionError), Job(lambda: 1 / 0) as job:
        job.result()


def test_a_job_whose_fork_dies_is_done_by_the_caller():
    with Job(lambda: os._exit(1) if parallel.is_a_fork() else "done") as job:
        assert (job.is_started, job.result()) == (True, "done")


def test_a_job_that_is_left_is_ended():
    with Job(lambda: time.sleep(600)) as job:
        process, _ = job._fork
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
