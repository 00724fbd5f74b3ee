"""Goes back through the routing weight and the activation. One program a pair."""

import triton
import triton.language as tl

from kernels.activations.activate import ARGUMENTS, activate_with_slopes
from kernels.codegen.declaration import Kernel, variants
from kernels.common.gpu.device_functions import follow_previous_kernel, present
from kernels.fused_moe.triton.pairs import expert_of


@triton.jit
def activate_grad(
    preactivation,  # [sorted rows, width, or twice that if gated]
    hidden_grad,  # [sorted rows, width]: y_grad times w2's transpose; null if only weighted_hidden is wanted
    exact_hidden_grad,  # the same in float32; one of the two is null
    smooth_scale,  # [experts, width] or null
    y_grad,  # [tokens, y_width]
    bias,  # [experts, y_width]: b2, or null
    topk_weights,  # [pairs]
    preactivation_grad,  # [sorted rows, as preactivation] or null
    weighted_hidden,  # [sorted rows, width] or null; it may be hidden_grad's memory
    topk_weights_grad,  # [pairs] or null
    rows, ids, wide_ids, experts, top_k, width, y_width, gated, activation, parameter_a, parameter_b,
    BLOCK_N: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    pair = tl.program_id(0).to(tl.int64)
    row, weight = tl.load(rows + pair).to(tl.int64), tl.load(topk_weights + pair)
    expert = expert_of(ids, pair, pair >= 0, wide_ids, experts).to(tl.int64)
    products = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, tl.where(row >= 0, width, 0), BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)
        inside, kept = column < width, preactivation + row * (1 + gated) * width + column
        gate = tl.load(kept, inside, other=0.0).to(tl.float32)
        up = tl.load(kept + width, inside & (gated != 0), other=1.0).to(tl.float32)
        grad = tl.load(hidden_grad + row * width + column, inside & present(hidden_grad), other=0.0).to(tl.float32)
        if present(exact_hidden_grad):
            grad = tl.load(exact_hidden_grad + row * width + column, inside, other=0.0)
        if present(smooth_scale):
            grad *= tl.load(smooth_scale + expert * width + column, inside, other=0.0)
        value, gate_slope, up_slope = activate_with_slopes((activation, parameter_a, parameter_b), gate, up)
        products += grad * value
        tl.store(weighted_hidden + row * width + column, value * weight, inside & present(weighted_hidden))
        target, wanted = preactivation_grad + row * (1 + gated) * width + column, inside & present(preactivation_grad)
        tl.store(target, grad * weight * gate_slope, wanted)
        tl.store(target + width, grad * weight * up_slope, wanted & (gated != 0))
    if present(topk_weights_grad):
        if present(bias) & (row >= 0):
            for first in range(0, y_width, BLOCK_N):
                column = first + tl.arange(0, BLOCK_N)
                biases = tl.load(bias + expert * y_width + column, column < y_width, other=0.0).to(tl.float32)
                products += biases * tl.load(y_grad + pair // top_k * y_width + column, column < y_width, other=0.0)
        tl.store(topk_weights_grad + pair, tl.sum(products))


KERNEL = Kernel(
    activate_grad,
    arguments=dict(
        preactivation="*DTYPE%16?", hidden_grad="*DTYPE%16", exact_hidden_grad="*fp32%16", smooth_scale="*fp32%16?",
        y_grad="*DTYPE%16?", bias="*DTYPE%16?", topk_weights="*fp32", preactivation_grad="*DTYPE%16",
        weighted_hidden="*DTYPE%16", topk_weights_grad="*fp32", rows="*i32", ids="*i32", wide_ids="i32", experts="i32",
        top_k="i32", width="i32%8?", y_width="i32%8?", gated="i32", **ARGUMENTS,
    ),
    variants=variants(DTYPE=["fp32", "fp16", "bf16"], ALIGNED=[True, False], BLOCK_N=[512], num_warps=[2]),
    keys=["DTYPE", "ALIGNED"],
    grid=["pairs"],
    launch_arguments=["pairs"],
)  # fmt: skip
