"""Runs a patched block as one op. A part joins it only if the result is the same, and nobody waits for its call."""

from typing import Any

import paddle

from paddle_moe_ops._paddle.amp import auto_casting
from paddle_moe_ops._paddle.calls import wanted_gradients
from paddle_moe_ops._paddle.private import has_forward_hooks
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.integrations.recognition import MLPS, forward_owner, is_hooked, is_plain_linear, known_activation
from paddle_moe_ops.integrations.stacked_experts import StackedExperts
from paddle_moe_ops.ops.fused_call import Options, run_block
from paddle_moe_ops.ops.route import checked_options, warn_of_constant_weights
from paddle_moe_ops.ops.signature import Tensors

Matrices = tuple[paddle.Tensor, paddle.Tensor]


def takes_experts(experts: paddle.nn.Layer) -> bool:
    if not isinstance(experts, StackedExperts) or "forward" in vars(experts):
        return False
    return experts.row_order is None and not has_forward_hooks(experts)


def takes_gate(gate: paddle.nn.Layer) -> bool:
    """A Linear in 16 bits rounds its logits, and the op does not."""
    exact = is_plain_linear(gate) and gate.weight.dtype == paddle.float32 and not auto_casting()
    return exact and not has_forward_hooks(gate)


def shared_weights(mlp: paddle.nn.Layer | None, experts: StackedExperts) -> Matrices | None:
    """w1 and w2 of a shared expert that the op can take."""
    if mlp is None or forward_owner(mlp) not in MLPS or not mlp.fuse_up_gate or getattr(mlp, "moe_dropout_prob", None):
        return None
    up, down = mlp.up_gate_proj, mlp.down_proj
    if not (is_plain_linear(up) and is_plain_linear(down) and up.bias is None and down.bias is None) or is_hooked(mlp):
        return None
    activation = "silu" if mlp.fuse_swiglu else known_activation(mlp.act_fn)
    return (up.weight, down.weight) if activation == experts.activation else None


def run(
    experts: StackedExperts,
    tokens: paddle.Tensor,
    router: tuple[Any, Any, Any],
    shared: Matrices | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
) -> list[paddle.Tensor]:
    """y, logits, weights, ids and counts. `router` is its weight, its bias and the selection bias."""
    tensors, options = experts.op_arguments(tokens, None, None)
    return _run((*tensors,), (*options,), router, shared or (None, None), (top_k, scoring, bool(renormalize)))


@traced_whole
def _run(
    given: tuple[Any, ...],
    settings: tuple[Any, ...],
    router: tuple[Any, Any, Any],
    shared: tuple[Any, Any],
    choice: tuple[int, str, bool],
) -> list[paddle.Tensor]:
    top_k, routing, _ = checked_options(*choice, 1, 1, "top2", 1.0)
    if top_k == 1 and choice[2] and wanted_gradients(router[0]):
        warn_of_constant_weights()
    tensors = Tensors(*given)._replace(
        router_weight=router[0],
        router_bias=router[1],
        selection_bias=router[2],
        shared_w1=shared[0],
        shared_w2=shared[1],
    )
    return run_block(tensors, Options(*settings)._replace(top_k=top_k, routing=[*map(int, routing), 1]))
