"""Other libraries' versions of the layer. SonicMoE is an optional install."""

import importlib.util
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.gpu_inputs import Batch, gated
from benchmarks.gpu_tools import DEVICE

Layer = Callable[..., torch.Tensor]  # of a Batch and the weights
TOLERANCE = 2e-2  # of their gradients: they take the routing weights, and give their gradient, in bfloat16


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def timed(peers: Mapping[str, Callable[[], float]]) -> dict[str, Any]:
    """A row's entries for its peers. One that raises, or is wrong, is named in the row and does not end the run."""
    times, failed = {}, {}
    for name, measure in peers.items():
        try:
            times[name] = measure()
        except Exception as error:
            traceback.print_exc()
            failed[name] = repr(error)
    return {"peers": times, "failed": failed or None}


def grouped_mm(batch: Batch, w1: torch.Tensor, w2: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    """The factors, if any, are a LoRA's four, with a scale of 1."""
    weights, ids = batch.route()
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(w1), device=DEVICE), right=True, out_int32=True)

    def product(rows: torch.Tensor, w: torch.Tensor, pair: tuple[torch.Tensor, ...]) -> torch.Tensor:
        result = torch._grouped_mm(rows, w, ends)
        if not pair:
            return result
        a, b = (factor.to(rows.dtype) for factor in pair)
        return result + torch._grouped_mm(torch._grouped_mm(rows, a, ends), b, ends)

    rows = product(gated(product(batch.x[order // batch.top_k], w1, factors[:2])), w2, factors[2:])
    by_pair = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, ids.shape)
    return torch.bmm(weights.to(rows.dtype)[:, None], by_pair)[:, 0]


def compiled_grouped_mm() -> Layer:
    torch.compiler.reset()  # after eight shapes it would run eagerly
    return torch.compile(grouped_mm, dynamic=False)


def sonic_layout(x: torch.Tensor, router: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor) -> list[torch.Tensor]:
    """Its matrices are [out, in], and gate and up alternate in w1."""
    return [x, *(w.mT.contiguous() for w in (router, w1.unflatten(-1, (2, -1)).mT.flatten(-2), w2))]


def sonic(x: torch.Tensor, router: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, top_k: int) -> torch.Tensor:
    """From hidden states, on tensors in `sonic_layout`."""
    from sonicmoe import moe_TC_softmax_topk_layer

    experts = w1.permute(1, 2, 0), None, w2.permute(1, 2, 0), None
    stream, inference = torch.cuda.current_stream().cuda_stream, not torch.is_grad_enabled()
    result: torch.Tensor = moe_TC_softmax_topk_layer(
        x, router, *experts, top_k, stream, is_inference_mode_enabled=inference
    )[0]
    return result
