"""The program that test_gpu_benchmarks.py runs."""

import torch

from benchmarks import gpu_tools
from benchmarks.shapes import Shape

SHAPE = Shape("tiny", 128, 64, 16, 2)


def run_once(calls, *_):
    for call in calls if isinstance(calls, list) else [calls]:
        call()
    return 1.0


def memory(forward, backward):
    backward(forward())
    return {"peak_mib": 0}


def main():
    torch.cuda.synchronize = gpu_tools.release_memory = lambda: None
    gpu_tools.time_us = gpu_tools.paddle_graph_us = gpu_tools.torch_graph_us = run_once
    gpu_tools.read_us, gpu_tools.copies_beyond_l2, gpu_tools.step_memory = float, lambda _: 2, memory
    from benchmarks import gpu_adapters, gpu_block, gpu_formats, gpu_layer, gpu_peers, gpu_sonic, gpu_training

    torch.manual_seed(0)
    torch.set_num_threads(1)  # its threads spin, which is slow beside other tests
    gpu_peers.compiled_grouped_mm = lambda: gpu_peers.grouped_mm  # compiling would take a minute
    gpu_layer.LARGE = gpu_block.LARGE = large = 32
    gpu_formats.TOKENS = (3, large)
    rows = list(gpu_formats.compare(SHAPE, gpu_formats.PUBLISHED | gpu_formats.OURS))
    compared = {row["case"]: key for row in rows for key in row if key.startswith("times")}
    assert (compared["tiny, mxfp4, 3"], compared["tiny, mxfp4, 32"]) == ("times wint4 grouped", "times bf16")
    for block in gpu_block.ERNIE, gpu_block.DEEPSEEK, gpu_block.QWEN3_NEXT:
        tiny = block._replace(shape=SHAPE, shared_width=96)
        rows += [gpu_block.measure(tiny, "wint2", 1), gpu_block.measure(tiny, "bf16", large)]
    rows += gpu_sonic.measure(SHAPE, 64)
    rows += [gpu_adapters.measure_training(SHAPE, "wint4", 64), gpu_adapters.measure_decoding(SHAPE, "wint2", 2)]
    rows += [gpu_adapters.measure_model(SHAPE, "wint4 grouped", 64, 4, 3)]
    with_peers = [
        gpu_layer.measure(SHAPE, "bf16", 3),
        gpu_training.measure(SHAPE, 64),
        gpu_adapters.measure_training(SHAPE, "bf16", 64),
    ]
    assert [list(row["peers"]) for row in with_peers] == [["grouped_mm"], ["grouped_mm", "compiled"], ["compiled"]]
    for row in rows + with_peers:
        assert 0 < row["error"] < 1e-2, row
    assert gpu_peers.timed({"right": lambda: 2.0, "wrong": lambda: 1 / 0}) == {
        "peers": {"right": 2.0},
        "failed": {"wrong": "ZeroDivisionError('division by zero')"},
    }


if __name__ == "__main__":
    main()
