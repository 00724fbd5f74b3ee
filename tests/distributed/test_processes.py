"""Sharded layers in real processes on loopback. One launch runs all the cases of the *_on_ranks.py files."""

import json
from pathlib import Path

import pytest

from tests.distributed.launcher import launch
from tests.distributed.worker import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[2, 4])
def outcomes(request, tmp_path_factory):
    """For each rank, each finished case's traceback or ""; and what the launcher printed."""
    folder = tmp_path_factory.mktemp("ranks")
    _, printed = launch(request.param, folder, Path(__file__).with_name("worker.py"), folder)
    logs = [folder / f"rank-{rank}.jsonl" for rank in range(request.param)]
    ranks = [dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {} for log in logs]
    return ranks, printed


@pytest.mark.parametrize("case", CASES)
def test_on_every_rank(outcomes, case):
    ranks, printed = outcomes
    for rank, results in enumerate(ranks):
        if results.get(case, "unfinished"):
            pytest.fail(f"rank {rank}: {results.get(case, 'hung or crashed: ' + printed)}", pytrace=False)
