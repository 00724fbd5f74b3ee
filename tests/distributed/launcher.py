"""Runs a script on several CPU ranks, over gloo on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

TIMEOUT_SECONDS = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(ranks, folder, *script_and_arguments):
    """The launcher's exit status, and the end of what it printed. The ranks work in `folder`."""
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    # The launcher wants an entry for each process; CUDA sees no device in these.
    environment |= {"CUDA_VISIBLE_DEVICES": ",".join(["-1"] * ranks), "PADDLE_MOE_OPS_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nnodes", "1"]
    command += ["--master", f"127.0.0.1:{free_port()}", "--nproc_per_node", str(ranks), "--log_dir", folder]
    with (folder / "launcher.log").open("w") as log:
        launcher = subprocess.Popen(
            [*command, *script_and_arguments], env=environment, cwd=folder, stdout=log, stderr=log
        )
        try:
            launcher.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)  # which it passes on to its workers
            launcher.wait(60)
    return launcher.returncode, (folder / "launcher.log").read_text(errors="replace")[-3000:]
