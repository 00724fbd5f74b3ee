"""Sharded layers in real processes on loopback. One launch runs all the cases of worker.py."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.worker import CASES, free_port

TIMEOUT_SECONDS = 240


@pytest.fixture(scope="module", params=[2, 4])
def outcomes(request, tmp_path_factory):
    """For each rank, each finished case's traceback or ""; and what the launcher printed."""
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    # The launcher wants an entry for each process; CUDA sees no device in these.
    environment |= {"CUDA_VISIBLE_DEVICES": ",".join(["-1"] * request.param), "PADDLE_MOE_OPS_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nnodes", "1"]
    command += ["--master", f"127.0.0.1:{free_port()}", "--nproc_per_node", str(request.param), "--log_dir", folder]
    command += [Path(__file__).with_name("worker.py"), folder]
    with (folder / "launcher.log").open("w") as log:
        launcher = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        try:
            launcher.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)  # which it passes on to its workers
            launcher.wait(60)
    logs = [folder / f"rank-{rank}.jsonl" for rank in range(request.param)]
    ranks = [dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {} for log in logs]
    return ranks, (folder / "launcher.log").read_text(errors="replace")[-3000:]


@pytest.mark.parametrize("case", CASES)
def test_on_every_rank(outcomes, case):
    ranks, printed = outcomes
    for rank, results in enumerate(ranks):
        if results.get(case, "unfinished"):
            pytest.fail(f"rank {rank}: {results.get(case, 'hung or crashed: ' + printed)}", pytrace=False)
