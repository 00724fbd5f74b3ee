"""The quantisation schemes of published checkpoints. Each has a module, whose `settings` reads its config.

A config names the settings that a checkpoint may use, and each matrix's own tensors show which one it has. So the lists
and patterns that assign settings to layers are never evaluated.
"""

from collections.abc import Callable, Sequence

from paddle_moe_ops.checkpoint.config import CONFIG, Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import Floats
from paddle_moe_ops.checkpoint.schemes import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from paddle_moe_ops.checkpoint.schemes.linear import Linear, Setting
from paddle_moe_ops.checkpoint.schemes.quantized import Quantized

__all__ = ["SCHEMES", "Linear", "Matrices", "Quantized", "Setting", "find_matrices", "read_settings"]

Matrices = Floats | Quantized
# By quant_method. Each takes the quantization_config and the language model's config.
SCHEMES: dict[str, Callable[[Config, Config], Sequence[Setting]]] = {
    "fp8": fp8.settings,
    "mxfp4": fp8.settings,  # for the other layers: gpt-oss's experts need no config
    "compressed-tensors": compressed_tensors.settings,
    "gptq": gptq.settings,
    "awq": awq.settings,
    "auto-round": auto_round.settings,
    "modelopt": modelopt.settings,
}


def read_settings(section: Config, model: Config) -> tuple[Setting, ...]:
    if not section.values:
        return ()
    method = "modelopt" if modelopt.wrote(section) else section.text("quant_method", among=SCHEMES)
    return tuple(dict.fromkeys(SCHEMES[method](section, model)))


def find_matrices(linear: Linear, settings: Sequence[Setting]) -> Matrices:
    """Check the names, types and shapes of the tensors that stand for a weight."""
    found, faults = [], []
    for setting in (mxfp4.Blocks(), *settings):
        try:
            found.append(setting.find(linear))
        except CheckpointError as fault:
            faults.append(fault)
    if fitting := [matrices for matrices in found if matrices]:
        return _most_general(fitting)
    if faults:
        raise faults[0]
    for packed in filter(linear.has, () if linear.has("weight") else ("qweight", "weight_packed")):
        raise linear.entry(packed).fault(f"is quantised, but {CONFIG} states no scheme that stores it so")
    return Floats.of(linear.shards.entry(linear.name, linear.oriented(linear.outputs, linear.inputs)), linear.out_first)


def _most_general(fitting: Sequence[Quantized]) -> Quantized:
    """Where several settings fit, the one that takes the least for granted."""
    best = max(fitting, key=lambda each: (len(each.entries), each.coding.zero_points, each.groups is not None))
    if any(each.coding.block != best.coding.block for each in fitting):
        raise best.entries[0].fault(f"has scales that fit more than one of the group sizes in {CONFIG}")
    return best
