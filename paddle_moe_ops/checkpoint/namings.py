"""The ways in which checkpoints name and orient the tensors of an MoE block."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Naming:
    """Names follow `{root}layers.{n}.{block}.`. A name without "{e}" holds all the experts, stacked."""

    block: str = "mlp"
    router: str = "gate.weight"
    w1: tuple[str, ...] = ("experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight")  # the halves, or the whole
    w2: str = "experts.{e}.down_proj.weight"
    # These follow the family's name for its shared expert.
    shared_w1: tuple[str, ...] = ("gate_proj.weight", "up_proj.weight")
    shared_w2: str = "down_proj.weight"
    dense_out_first: bool = True  # the router and the shared expert are [out, in]
    experts_out_first: bool = True
    interleaved: bool = False  # gate and up alternate in w1 and b1


_STACKED = Naming(w1=("experts.gate_up_proj",), w2="experts.down_proj")

# Converted checkpoints record these keys, so they must not change.
NAMINGS = {
    "separate": Naming(),
    "stacked": _STACKED,  # transformers 5 with save_original_format=False
    "paddle": Naming(
        w1=("experts.{e}.up_gate_proj.weight",),
        shared_w1=("up_gate_proj.weight",),
        dense_out_first=False,
        experts_out_first=False,
    ),
    "mixtral": Naming(
        block="block_sparse_moe", w1=("experts.{e}.w1.weight", "experts.{e}.w3.weight"), w2="experts.{e}.w2.weight"
    ),
    "granite": Naming(
        block="block_sparse_moe", router="router.layer.weight", w1=("input_linear.weight",), w2="output_linear.weight"
    ),
    "granite_stacked": replace(_STACKED, block="block_sparse_moe", router="router.weight"),
    "gpt_oss": replace(_STACKED, router="router.weight", experts_out_first=False, interleaved=True),
}
