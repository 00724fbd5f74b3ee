"""What PaddleFormers' MoE blocks compute, on stacked experts. A block keeps its class, gate and shared experts."""

import paddle

from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.private import orthogonal_loss
from paddle_moe_ops.integrations import one_op
from paddle_moe_ops.integrations.recognition import forward_owner, require, require_no_hooks
from paddle_moe_ops.ops.losses import count_pairs, load_balancing_loss, router_z_loss
from paddle_moe_ops.ops.route import MAX_EXPERTS, MAX_TOP_K, route


def _check_sizes(experts: int, top_k: int) -> None:
    require(experts <= MAX_EXPERTS, f"it has {experts} experts but must have at most {MAX_EXPERTS}")
    require(top_k <= MAX_TOP_K, f"it takes {top_k} experts for a token but must take at most {MAX_TOP_K}")


def check_qwen3(block: paddle.nn.Layer) -> None:
    _check_sizes(block.num_experts, block.top_k)
    require(not block.sequence_parallel, "it uses sequence parallelism")


def qwen3_forward(self: paddle.nn.Layer, hidden_states: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    tokens = hidden_states.reshape([-1, hidden_states.shape[-1]])
    if one_op.takes_experts(self.experts) and one_op.takes_gate(self.gate):
        router = self.gate.weight, self.gate.bias, None
        y, logits, _, _, _ = one_op.run(self.experts, tokens, router, None, self.top_k, "softmax", self.norm_topk_prob)
        return y.reshape(hidden_states.shape), logits
    logits = self.gate(tokens.astype(self.gate.weight.dtype))
    weights, ids = route(logits, self.top_k, renormalize=bool(self.norm_topk_prob))
    return self.experts(tokens, ids, weights).reshape(hidden_states.shape), logits


def check_ernie(block: paddle.nn.Layer) -> None:
    require(block.world_size == 1, "its experts are spread over several ranks")
    require(not block.config.sequence_parallel, "it uses sequence parallelism")
    require(not block.gate.use_multimodel_experts and not block.gate.use_token_type_bias, "it routes by token type")
    require(not block.group_experts, "it takes one expert from each group (moe_group_experts)")
    require(not block.all_to_all_dropout, "it skips routing at random (moe_all_to_all_dropout)")
    require(forward_owner(block.gate) == "TopKGate", "its gate has a forward of its own")
    require_no_hooks(block.gate, "its gate")
    require(block.output_postprocess is None, "it has an output_postprocess")
    experts = block.gate.num_experts
    _check_sizes(experts, block.k)
    require(
        min(block.gate.cap) >= experts,
        f"it may drop tokens (moe_capacity), and we drop none; load it with moe_capacity={[experts] * 3}",
    )
    require(
        block.norm_min == 1e-12 or not block.gate.norm_gate_logits,
        "it has a floor for the sum of the routing weights (moe_norm_min), which transformers applies and "
        "PaddleFormers does not; load it with moe_norm_min=1e-12 for PaddleFormers' result",
    )


@paddle.jit.not_to_static  # a full graph traces it as it is: rewriting it would break no_auto_cast
def ernie_forward(
    self: paddle.nn.Layer, input: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor | None, paddle.Tensor]:
    tokens = input.reshape([-1, input.shape[-1]])
    experts, shared, renormalize = self.experts, self.shared_experts, bool(self.gate.norm_gate_logits)
    scoring, _, _ = _ernie_settings(self.gate)
    with no_auto_cast():
        bias = self.moe_statics.e_score_correction_bias[0] if self.use_correction_bias else None
    inside = counts = None
    if one_op.takes_experts(experts):
        inside, router = one_op.shared_weights(shared, experts), (self.gate.weight, None, bias)
        y, logits, weights, ids, counts = one_op.run(experts, tokens, router, inside, self.k, scoring, renormalize)
    else:
        with no_auto_cast():
            logits = paddle.matmul(widened(tokens), widened(self.gate.weight))
            weights, ids = route(logits, self.k, bias=bias, scoring=scoring, renormalize=renormalize)
        y = experts(tokens, ids, weights)
    if shared is not None and inside is None:
        y = y + shared(tokens)
    with no_auto_cast():
        loss = _ernie_router_loss(self, logits) if self.training else None
        if self.training and self.use_correction_bias:
            counts = count_pairs(ids, logits.shape[-1]) if counts is None else counts
            self.moe_statics.expert_usage[0] += counts.astype("int64")
    return y.reshape(input.shape), weights, loss, logits


def _ernie_settings(gate: paddle.nn.Layer) -> tuple[str, float, float]:
    """The scoring function, and the factors of the balance loss and the z-loss."""
    config = gate.config
    if hasattr(gate, "moe_aux_loss_lambda"):  # the names in PaddleFormers 0.4
        return config.moe_gate_act, config.moe_aux_loss_lambda, config.moe_z_loss_lambda
    return config.scoring_func, config.router_aux_loss_coef, config.router_z_loss_coef


def _ernie_router_loss(block: paddle.nn.Layer, logits: paddle.Tensor) -> paddle.Tensor:
    config, loss = block.config, paddle.zeros([1], "float32")
    loss.stop_gradient = False  # the decoder layer gives it a gradient even if the router is frozen
    scoring, balance_factor, z_factor = _ernie_settings(block.gate)
    if balance_factor:
        _, unbiased = route(logits.detach(), block.k)
        balance = load_balancing_loss(logits, unbiased, scoring=scoring)
        loss = loss + balance_factor * block.k * balance
    if config.moe_orthogonal_loss_lambda:
        loss = loss + config.moe_orthogonal_loss_lambda * orthogonal_loss(block.gate)
    if z_factor:
        loss = loss + z_factor * router_z_loss(logits)
    return loss
