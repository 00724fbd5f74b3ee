"""Quantises a layer's routed experts, plainly or to suit a sample of its inputs."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.formats import QuantizedWeight, find_format
from paddle_moe_ops.nn.axes import QUANTIZABLE
from paddle_moe_ops.nn.experts import Experts, Weight
from paddle_moe_ops.ops.activations import find_kind, name_and_bits
from paddle_moe_ops.quant import quantize
from paddle_moe_ops.quant.calibration import Covariance, Sample, smoothing
from paddle_moe_ops.quant.encoder import Problem, encode_experts, require_finite
from paddle_moe_ops.quant.metric import finite_floats, metric_of

ROUTED_AT_ONCE = 8192  # tokens


def quantize_experts(
    layer: Experts,
    formats: Mapping[str, str],
    calibration: host.Array | None = None,
    k_order: str = "natural",
    group_sizes: Mapping[str, int | None] | None = None,
) -> dict[str, Any]:
    """Those of "w1" and "w2" that `formats` names, quantised; the layer is not changed. `k_order` is wint2's.

    A calibrated w8a8 or fp8 w2 comes with its "smooth_scale". To calibrate, the layer must have a router, as MoE has.
    """
    weights = layer.expert_tensors()
    orders, groups = {}, group_sizes or {}
    for name, format in formats.items():
        weight, found = weights[name], find_format(format)
        if isinstance(weight, QuantizedWeight):
            raise ValueError(f"{name} is already {weight.format}; quantise the original weights instead")
        found.check_shape(weight.shape, name)
        found.check_group_size(groups.get(name))
        orders[name] = found.check_k_order(k_order if found.needs_k_order else "natural")
    if calibration is None:
        return {
            name: quantize(weights[name], format, group_size=groups.get(name), k_order=orders[name])
            for name, format in formats.items()
        }

    for name in QUANTIZABLE:
        if isinstance(weights[name], paddle.Tensor):
            require_finite(weights[name], name)
    sample = _sample(layer, calibration)
    results: dict[str, Any] = {}
    if "w2" in formats and find_format(formats["w2"]).quantizes_activations:
        results["smooth_scale"], factors = host.zeros(layer.expert_shape("smooth_scale"), np.dtype(np.float32))

    def w1_hessian(expert: int) -> np.ndarray:
        tokens, importance = sample.tokens(expert)
        return Covariance(tokens * importance).hessian()

    def w2_problem(expert: int) -> Problem:
        tokens, importance = sample.tokens(expert)
        original = host.expert_array(weights["w2"], expert)
        activations = _activations(layer, results.get("w1", weights["w1"]), expert, tokens)
        covariance = Covariance(activations * importance)
        matrix = original
        if "w1" in results:
            exact = _activations(layer, weights["w1"], expert, tokens) * importance
            largest = float(ml_dtypes.finfo(original.dtype).max)
            matrix = covariance.refit(original.astype(np.float32), exact).clip(-largest, largest).astype(original.dtype)
        if "smooth_scale" in results:
            matrix = matrix.astype(np.float32)
            factors[expert] = smoothing(activations, importance, matrix, formats["w2"])
            matrix, covariance = (
                matrix / factors[expert, :, None],
                Covariance(activations * factors[expert] * importance),
            )
        return matrix, metric_of(covariance.hessian(), "hessian", len(matrix), find_format(formats["w2"]), orders["w2"])

    if "w1" in formats:
        results["w1"] = quantize(
            weights["w1"], formats["w1"], group_size=groups.get("w1"), k_order=orders["w1"], hessian=w1_hessian
        )
    if "w2" in formats:
        place, shape = host.place_of(weights["w2"]), weights["w2"].shape
        results["w2"] = encode_experts(
            find_format(formats["w2"]), shape, orders["w2"], place, w2_problem, groups.get("w2")
        )
    return results


def _sample(layer: Experts, calibration: host.Array) -> Sample:
    host.require_array(calibration, "calibration")
    shape = list(calibration.shape)
    if shape[-1:] != [layer.hidden_size] or 0 in shape:
        raise ValueError(f"calibration has shape {shape} but must have shape [..., {layer.hidden_size}], with a token")
    states = finite_floats(calibration, "calibration").reshape(-1, layer.hidden_size)
    routings = []
    with paddle.no_grad():
        for first in range(0, len(states), ROUTED_AT_ONCE):
            tokens = host.as_tensor(states[first : first + ROUTED_AT_ONCE].astype(np.float32), layer.w1.place)
            routings.append([*map(host.as_array, layer.choose_experts(layer.router(tokens)))])
    weights, ids = map(np.concatenate, zip(*routings, strict=True))
    if not np.isfinite(weights).all():
        raise ValueError("calibration gives routing weights that are not finite; check it and the router's weights")
    return Sample(states, weights, ids, layer.num_experts)


def _activations(layer: Experts, w1: Weight, expert: int, tokens: np.ndarray) -> np.ndarray:
    matrix = w1.dequantize_expert(expert) if isinstance(w1, QuantizedWeight) else host.expert_array(w1, expert)
    preactivation = tokens @ matrix.astype(np.float32, copy=False)
    if layer.b1 is not None:
        preactivation += host.expert_array(layer.b1, expert).astype(np.float32)
    tensor = host.as_tensor(preactivation, paddle.CPUPlace())
    name, bits = name_and_bits(layer.activation)
    activations = host.as_array(call("pmo_activate", tensor, find_kind(name).id, layer.gated, bits)[0])
    if not np.isfinite(activations).all():
        raise ValueError(f"calibration gives expert {expert} activations that are not finite; check it and b1")
    return activations
