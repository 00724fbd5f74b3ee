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
    shared_beside_block: bool = False  # its name then follows `{root}layers.{n}.`
    dense_out_first: bool = True  # the router and the shared expert are [out, in]
    experts_out_first: bool = True
    interleaved: bool = False  # gate and up alternate in w1 and b1


_STACKED = Naming(w1=("experts.gate_up_proj",), w2="experts.down_proj")
_NUMBERED = Naming(w1=("experts.{e}.w1.weight", "experts.{e}.w3.weight"), w2="experts.{e}.w2.weight")
_GRANITE = Naming(
    block="block_sparse_moe",
    router="router.layer.weight",
    w1=("input_linear.weight",),
    w2="output_linear.weight",
    shared_w1=("input_linear.weight",),
    shared_w2="output_linear.weight",
    shared_beside_block=True,
)
_NEMOTRON = Naming(block="mixer", w1=("experts.{e}.up_proj.weight",), shared_w1=("up_proj.weight",))

# Converted checkpoints record these keys, so they must not change.
NAMINGS = {
    "separate": Naming(),
    "stacked": _STACKED,  # transformers 5 with save_original_format=False
    "stacked_in_first": replace(_STACKED, experts_out_first=False),  # as Qwen3-VL is published
    "paddle": Naming(
        w1=("experts.{e}.up_gate_proj.weight",),
        shared_w1=("up_gate_proj.weight",),
        dense_out_first=False,
        experts_out_first=False,
    ),
    "mixtral": replace(_NUMBERED, block="block_sparse_moe"),
    "granite": _GRANITE,
    "granite_stacked": replace(_GRANITE, router="router.weight", w1=_STACKED.w1, w2=_STACKED.w2),
    "hunyuan": Naming(router="gate.wg.weight"),
    "hunyuan_stacked": replace(_STACKED, router="gate.wg.weight"),
    "lfm2": replace(_NUMBERED, block="feed_forward"),
    "lfm2_stacked": replace(_STACKED, block="feed_forward"),
    "nemotron": _NEMOTRON,
    "nemotron_stacked": replace(_NEMOTRON, w1=("experts.up_proj",), w2=_STACKED.w2),
    "gpt_oss": replace(_STACKED, router="router.weight", experts_out_first=False, interleaved=True),
}
