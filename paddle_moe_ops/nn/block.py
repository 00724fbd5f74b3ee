"""Runs a whole layer as one op, unless something needs its parts."""

from typing import Any

import paddle

from paddle_moe_ops._paddle.calls import wanted_gradients
from paddle_moe_ops._paddle.private import has_forward_hooks
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.nn.parts import Router, SharedExpert, check_tokens
from paddle_moe_ops.ops.activations import name_and_bits
from paddle_moe_ops.ops.arguments import constant
from paddle_moe_ops.ops.fused_call import Options, run_block, run_fused_moe, run_router
from paddle_moe_ops.ops.losses import check_token_mask, count_pairs
from paddle_moe_ops.ops.route import checked_options, run_route, warn_of_constant_weights
from paddle_moe_ops.ops.signature import Tensors

_ROUTER_FORWARD, _SHARED_FORWARD = Router.forward, SharedExpert.forward
_RUN_EXPERTS, _RUN_OP = Experts.run_experts, Experts.run_op
_EXPERTS_TENSORS, _EXPERTS_OPTIONS = Tensors._fields.index("router_weight"), Options._fields.index("shared_w1_format")


def is_still(method: Any, function: Any) -> bool:
    """Whether neither a subclass nor an assignment has replaced this method."""
    return getattr(method, "__func__", None) is function


def fits_one_op(layer: Any) -> bool:
    """Whether the op would do all that the layer's parts do, and nobody is waiting for one of them to be called."""
    router, shared = layer.router, layer.shared
    if layer.sharding is not None or layer.row_order is not None:
        return False
    if not (is_still(layer.run_experts, _RUN_EXPERTS) and is_still(layer.run_op, _RUN_OP)):
        return False
    if type(router) is not Router or not is_still(router.forward, _ROUTER_FORWARD) or has_forward_hooks(router):
        return False
    return shared is None or (
        type(shared) is SharedExpert
        and is_still(shared.forward, _SHARED_FORWARD)
        and not has_forward_hooks(shared)
        and shared.row_order is None
        and name_and_bits(shared.activation) == name_and_bits(layer.activation)  # SOT cannot compare their dicts
    )


def run_as_one_op(
    layer: Any, x: paddle.Tensor, with_routing: bool, token_mask: paddle.Tensor | None
) -> list[paddle.Tensor]:
    """y and, `with_routing`, the fields of a Routing."""
    tensors, options = layer.op_arguments(x, None, None)
    router, shared = layer.router, layer.shared
    matrices = (None, None, None) if shared is None else (shared.w1, shared.w2, shared.gate)
    shared_formats: tuple[list[int], list[int]] = ([], []) if shared is None else shared.op_formats()
    choice = layer.top_k, layer.scoring, layer.renormalize, layer.num_groups, layer.top_groups, layer.group_score
    return _checked_run(
        (*tensors[:_EXPERTS_TENSORS], router.weight, router.bias, layer.selection_bias, token_mask, *matrices),
        (*options[:_EXPERTS_OPTIONS], *shared_formats),
        (*choice, layer.scale),
        bool(with_routing),
        layer.training,
    )


@traced_whole
def _checked_run(
    given: tuple[Any, ...], options: tuple[Any, ...], choice: tuple[Any, ...], with_routing: bool, training: bool
) -> list[paddle.Tensor]:
    tensors = Tensors(*given)
    top_k, (scoring, renormalize, *groups), scale = checked_options(*choice)
    if not isinstance(tensors.x, paddle.Tensor) or tensors.token_mask is not None:  # otherwise the op is soon enough
        check_tokens(tensors.x, tensors.router_weight.shape[0])
    if tensors.token_mask is not None:
        check_token_mask(tensors.token_mask, tensors.x)
        tensors = tensors._replace(token_mask=constant(tensors.token_mask).astype("bool"))
    if top_k == 1 and renormalize and training and wanted_gradients(tensors.router_weight):
        warn_of_constant_weights()
    eager = with_routing and paddle.in_dynamic_mode()
    routing_trains = eager and wanted_gradients(tensors.x, tensors.router_weight, tensors.router_bias) > 0
    if routing_trains and 0 not in tensors.x.shape:
        return _in_steps(tensors, Options(*options), choice)
    routing = [scoring, int(renormalize), *groups, int(with_routing)]
    results = run_block(tensors, Options._make((*options, top_k, routing, scale)))
    if eager and not routing_trains:
        results[1].stop_gradient = results[2].stop_gradient = True
    return results


def _in_steps(tensors: Tensors, options: Options, choice: tuple[Any, ...]) -> list[paddle.Tensor]:
    """The one op's results from three, so that a hook on the routing, or `paddle.grad`, finds y's gradient there."""
    logits = run_router(tensors.x, tensors.router_weight, tensors.router_bias)
    weights, ids = run_route(logits, tensors.selection_bias, *checked_options(*choice))
    no_router = dict.fromkeys(("router_weight", "router_bias", "selection_bias", "token_mask"))
    y = run_fused_moe(tensors._replace(topk_weights=weights, topk_ids=ids, **no_router), options)
    return [y, logits, weights, ids, count_pairs(ids, logits.shape[-1], tensors.token_mask)]
