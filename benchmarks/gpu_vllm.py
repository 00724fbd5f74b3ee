"""vLLM's routing kernels and Triton experts, in bfloat16. It is an optional install."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from benchmarks.gpu_inputs import Batch
from benchmarks.gpu_tools import torch_calls_us

# vLLM ships tuned tiles for some shapes and cards only, so we also try those that most of its tables hold.
TILE_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
SMALL_TILES = [
    (16, 32, 128, 1, 4, 5),
    (16, 64, 64, 1, 4, 5),
    (16, 64, 256, 1, 4, 3),
    (16, 128, 128, 1, 4, 3),
    (16, 256, 128, 1, 4, 3),
    (32, 128, 128, 1, 4, 3),
]
LARGE_TILES = [(128, 256, 64, 1, 8, 4), (128, 256, 64, 16, 8, 4)]
MOST_TOKENS_ON_TWO_STREAMS = 256  # as in vLLM's own layer


def tuned_us(calls: Sequence[Callable[[], object]]) -> float:
    """With the best of those tiles and its own choice."""
    from vllm.model_executor.layers.fused_moe import override_config

    def us(tile: tuple[int, ...] | None, brief: bool = True) -> float:
        with override_config(tile and dict(zip(TILE_KEYS, tile, strict=True))):
            return torch_calls_us(calls, brief)

    return us(min([None, *(LARGE_TILES if len(calls) == 1 else SMALL_TILES)], key=us), brief=False)


def laid_out(w: torch.Tensor) -> torch.Tensor:
    """A copy, as [..., out, in]."""
    return w.mT.clone(memory_format=torch.contiguous_format)


def layer(batch: Batch, w1: torch.Tensor, w2: torch.Tensor) -> torch.Tensor:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk

    weights, ids, _ = fused_topk(batch.x, batch.logits, batch.top_k, renormalize=True)
    result: torch.Tensor = fused_experts(batch.x, w1, w2, weights, ids)
    return result


def _logits(x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    from vllm import _custom_ops

    if router.dtype == torch.float32:
        return x.float() @ router.T
    if router.shape == (256, 7168) and len(x) <= 16:  # it has a kernel for DeepSeek-V3's
        return _custom_ops.dsv3_router_gemm(x, router, torch.float32)
    return torch.mm(x, router.T, out_dtype=torch.float32)


def _routing(x: torch.Tensor, state: Mapping[str, torch.Tensor], top_k: int, options: Mapping[str, Any]) -> Any:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

    logits, bias = _logits(x, state["router.weight"]), state.get("selection_bias")
    if not options:
        return fused_topk_bias(x, logits, "softmax", bias, top_k, True)
    groups = options["num_groups"], options["top_groups"]
    return fused_grouped_topk(x, logits, top_k, True, bias, *groups, options["scoring"], options["scale"])


def _shared_expert(x: torch.Tensor, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
    hidden = x.new_empty(len(x), state["shared.w2"].shape[1])
    torch.ops._C.silu_and_mul(hidden, x @ state["shared.w1"].T)  # noqa: SLF001
    y = hidden @ state["shared.w2"].T
    return y * (x @ state["shared.gate"].T).sigmoid() if "shared.gate" in state else y


_second_stream = cache(lambda: torch.cuda.Stream())


def block(x: torch.Tensor, state: Mapping[str, torch.Tensor], top_k: int, routing: Mapping[str, Any]) -> torch.Tensor:
    """Its kernels and cuBLAS, put together as its models do. `state` has our keys, and its matrices are `laid_out`."""
    from vllm.model_executor.layers.fused_moe import fused_experts

    main = torch.cuda.current_stream()
    aside = _second_stream() if len(x) <= MOST_TOKENS_ON_TWO_STREAMS else main
    aside.wait_stream(main)
    with torch.cuda.stream(aside):
        shared = _shared_expert(x, state)
    routed: torch.Tensor = fused_experts(x, state["w1"], state["w2"], *_routing(x, state, top_k, routing))
    main.wait_stream(aside)
    return routed + shared
