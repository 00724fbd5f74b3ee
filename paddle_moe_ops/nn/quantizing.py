"""Quantises a layer's routed experts or its shared one, plainly or to suit a sample of its inputs."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.formats import FORMATS, QuantizedWeight, find_format
from paddle_moe_ops.nn.axes import QUANTIZABLE
from paddle_moe_ops.nn.encoding import Encoding, EncodingOptions
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.nn.parts import SharedExpert, shared_routing
from paddle_moe_ops.ops.activations import find_kind, name_and_bits
from paddle_moe_ops.ops.linear import linear
from paddle_moe_ops.quant.calibration import Covariance, Sample, smoothing
from paddle_moe_ops.quant.encoder import SECONDS_BEFORE_PROGRESS_BAR, require_finite
from paddle_moe_ops.quant.metric import finite_floats

ROUTED_AT_ONCE = 8192  # tokens
SHARED = "shared."  # starts the names of the shared expert's matrices
AnyExperts: TypeAlias = Experts | SharedExpert


def wanted_formats(layer: Experts, format: Any, shared: bool | str) -> dict[str, str]:
    """By the name of each weight, from the arguments of `MoE.quantize`."""
    if not isinstance(shared, bool | str):
        raise TypeError(f"shared is {shared!r} but must be True, False or a format's name")
    routed = {} if format is None and isinstance(shared, str) else dict.fromkeys(QUANTIZABLE, format)
    if shared is False:
        return routed
    if layer.shared is None:
        raise ValueError(f"shared is {shared!r} but the layer has no shared expert")
    return routed | {SHARED + name: format if shared is True else shared for name in QUANTIZABLE}


def quantize_experts(
    layer: Experts, formats: Mapping[str, str], inputs: host.Array | None = None, options: EncodingOptions | None = None
) -> dict[str, Any]:
    """Those of "w1", "w2", "shared.w1" and "shared.w2" that `formats` names, quantised; the layer is not changed.

    A calibrated w8a8 or fp8 "w2" comes with its "smooth_scale". `inputs` are [..., H], and need a router, as MoE has.
    """
    encodings: dict[str, dict[str, Encoding]] = {}
    for key, format in formats.items():
        name = key.removeprefix(SHARED)
        weight = (layer if key == name else layer.shared).expert_tensors()[name]
        if isinstance(weight, QuantizedWeight):
            raise ValueError(f"{key} is already {weight.format}; quantise the original weights instead")
        find_format(format).check_shape(weight.shape, key)
        if key != name:  # now, so that it is named and does not wait for the routed experts
            require_finite(weight, key)
        encodings.setdefault(key.removesuffix(name), {})[name] = (options or EncodingOptions()).encoding(format)
    return {
        start + name: result
        for start, part in encodings.items()
        for name, result in _quantize(layer.shared if start else layer, part, inputs).items()
    }


def adopt_quantized(layer: Experts, results: Mapping[str, Any]) -> None:
    """Put what `quantize_experts` gave in place of the layer's own."""
    shared = {key: weight for key, weight in results.items() if key.startswith(SHARED)}
    layer.adopt_experts({key: weight for key, weight in results.items() if key not in shared})
    if shared:
        layer.shared.adopt({SHARED + name: getattr(layer.shared, name) for name in QUANTIZABLE} | shared)


def _quantize(layer: AnyExperts, encodings: Mapping[str, Encoding], inputs: host.Array | None) -> dict[str, Any]:
    weights = layer.expert_tensors()
    if inputs is None:
        return {name: each.encode(weights[name]).to(layer.w1.place) for name, each in encodings.items()}

    for name in QUANTIZABLE:
        if isinstance(weights[name], paddle.Tensor):
            require_finite(weights[name], name)
    sample, stacks = route_sample(layer, inputs), {}
    experts = tqdm(
        range(layer.num_experts), "calibrating", unit="expert", delay=SECONDS_BEFORE_PROGRESS_BAR, leave=None
    )
    for expert in experts:
        for name, row in _calibrate(layer, expert, encodings, sample).items():
            if not expert:
                stacks[name] = host.zeros([layer.num_experts, len(row)], row.dtype)
            stacks[name][1][expert] = row
    results = {name: host.moved(tensor, layer.w1.place) for name, (tensor, _) in stacks.items()}
    return results | {
        name: QuantizedWeight(each.format, weights[name].shape, results[name]) for name, each in encodings.items()
    }


def route_sample(layer: AnyExperts, calibration: host.Array) -> Sample:
    host.require_array(calibration, "calibration")
    shape = list(calibration.shape)
    if shape[-1:] != [layer.hidden_size] or 0 in shape:
        raise ValueError(f"calibration has shape {shape} but must have shape [..., {layer.hidden_size}], with a token")
    states = finite_floats(calibration, "calibration").reshape(-1, layer.hidden_size)
    routings = []
    with paddle.no_grad():
        for first in range(0, len(states), ROUTED_AT_ONCE):
            tokens = host.as_tensor(states[first : first + ROUTED_AT_ONCE].astype(np.float32), layer.w1.place)
            if isinstance(layer, SharedExpert):
                routing = shared_routing(tokens, layer.gate)
            else:
                routing = layer.choose_experts(layer.router(tokens))
            routings.append([*map(host.as_array, routing)])
    weights, ids = map(np.concatenate, zip(*routings, strict=True))
    if not np.isfinite(weights).all():
        raise ValueError("calibration gives routing weights that are not finite; check it and the router's weights")
    return Sample(states, weights, ids, layer.num_experts)


def expert_matrix(layer: AnyExperts, name: str, expert: int) -> np.ndarray:
    """With its rows in the order of a token's channels."""
    weight = layer.expert_tensors()[name]
    if not isinstance(weight, QuantizedWeight):
        return host.expert_array(weight, expert)
    if name == "w1" and layer.row_order is not None:
        return weight.dequantize_expert(expert)[np.argsort(host.expert_array(layer.row_order, expert))]
    return weight.dequantize_expert(expert)


def preactivations(layer: AnyExperts, expert: int, tokens: np.ndarray, w1: np.ndarray) -> np.ndarray:
    sums = host.as_array(linear(*(host.as_tensor(array, paddle.CPUPlace()) for array in (tokens, w1.T))))
    return sums if layer.b1 is None else sums + host.expert_array(layer.b1, expert).astype(np.float32)


def activate(layer: AnyExperts, expert: int, sums: np.ndarray) -> np.ndarray:
    name, bits = name_and_bits(layer.activation)
    (result,) = call("pmo_activate", host.as_tensor(sums, paddle.CPUPlace()), find_kind(name).id, layer.gated, bits)
    if not np.isfinite(activations := host.as_array(result)).all():
        raise ValueError(f"calibration gives expert {expert} activations that are not finite; check it and b1")
    return activations


def _calibrate(
    layer: AnyExperts, expert: int, encodings: Mapping[str, Encoding], sample: Sample
) -> dict[str, np.ndarray]:
    """One expert's stored bytes of each weight, and a routed one's smooth_scale if it needs one."""
    rows, importance = sample.rows(expert)
    tokens = sample.states[rows].astype(np.float32)
    w1 = decoded = expert_matrix(layer, "w1", expert)
    results = {}
    if "w1" in encodings:
        weight = encodings["w1"].encode(w1[None], Covariance(tokens * importance).hessian())
        results["w1"], decoded = host.as_array(weight.data)[0], weight.dequantize_expert(0)
    if "w2" not in encodings:
        return results

    activations = activate(layer, expert, preactivations(layer, expert, tokens, decoded))
    covariance, w2 = Covariance(activations * importance), expert_matrix(layer, "w2", expert)
    if "w1" in encodings:
        exact = activate(layer, expert, preactivations(layer, expert, tokens, w1))
        w2 = covariance.refit(w2, exact * importance)
    if FORMATS[encodings["w2"].format].quantizes_activations and isinstance(layer, Experts):
        w2 = w2.astype(np.float32)
        results["smooth_scale"] = factors = smoothing(activations, importance, w2, encodings["w2"].format)
        w2, covariance = w2 / factors[:, None], Covariance(activations * factors * importance)
    weight = encodings["w2"].encode(w2[None], covariance.hessian())
    return results | {"w2": host.as_array(weight.data)[0]}
