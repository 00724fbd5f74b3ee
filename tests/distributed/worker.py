"""What each process of test_processes.py runs: every case whose name has the second argument in it, if there is one."""

import json
import sys
import traceback
from pathlib import Path

import paddle.distributed as dist
import pytest

from tests.distributed import layer_on_ranks, training_on_ranks  # noqa: F401  They register their cases.
from tests.distributed.cases import CASES


def main():
    dist.init_parallel_env()
    with Path(sys.argv[1], f"rank-{dist.get_rank()}.jsonl").open("w", buffering=1) as log:
        for name, run in CASES.items():
            if "".join(sys.argv[2:]) not in name:
                continue
            try:
                run()
                failure = ""
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=log)
    dist.barrier()


if __name__ == "__main__":
    main()
