"""A row for each family of whole models: the keys of config.json that shape its decoder outside the MoE blocks.

Every key of PLAIN is honoured or refused. A family either reads it, with the default that transformers gives it, or
has one value for it, which a config may repeat but not change.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_moe_ops.checkpoint.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
PLAIN = {
    "attention_bias": False,
    "qkv_bias": False,
    "mlp_bias": False,
    "use_qk_norm": False,
    "qk_norm_type": "per_head",
    "attn_output_gate": False,
    "clip_qkv": None,
    "use_sliding_window": False,
    "sliding_window": None,
    "partial_rotary_factor": 1.0,
    "rotary_dim": None,
    "rope_interleave": False,
    "kv_lora_rank": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    # The models' own code, PaddleFormers or vLLM reads these; transformers does not.
    "use_rmsnorm": True,
    "compression_ratio": 1.0,
    "rope_3d": False,
    "dual_chunk_attention_config": None,
    "is_causal": True,
}


@dataclass(frozen=True)
class Architecture:
    reads: Mapping[str, Any]  # with their defaults
    always: Mapping[str, Any] = field(default_factory=dict)  # where that differs from PLAIN
    layer_type: Callable[[Config, int], str] = lambda config, layer: FULL
    reads_layer_types: bool = False  # whether that key overrides `layer_type`
    output_bias: bool = True  # whether attention_bias gives o_proj one too
    sinks: bool = False
    norm_offset: float = 0.0  # added to the norms' stored weights
    grouped_delta: bool = False  # the gated delta rule's projections are stored key head by key head


def _common(epsilon: float, theta: float, context: int, **others: Any) -> dict[str, Any]:
    return {"rms_norm_eps": epsilon, "rope_theta": theta, "max_position_embeddings": context, **others}


def _qwen2_layer(config: Config, layer: int) -> str:
    slides = config.flag("use_sliding_window", False) and layer < config.integer("max_window_layers", 28, 0)
    return SLIDING if slides and not layer % 2 else FULL


def _qwen3_layer(config: Config, layer: int) -> str:
    return SLIDING if config.flag("use_sliding_window", False) and config.get("sliding_window") else FULL


_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_LATENT = {"attention_bias": False, "kv_lora_rank": 512, "q_lora_rank": 1536}
_WHOLE_QK_NORM = {"use_qk_norm": True, "qk_norm_type": "per_layer"}
_DEEPSEEK_V3 = Architecture(_common(1e-6, 1e4, 4096, **_LATENT, rope_interleave=True))
_QWEN3_5 = Architecture(
    _common(1e-6, 1e4, 32768, head_dim=256, attention_bias=False, partial_rotary_factor=0.25),
    {"use_qk_norm": True, "attn_output_gate": True},
    lambda config, layer: LINEAR if (layer + 1) % config.integer("full_attention_interval", 4) else FULL,
    reads_layer_types=True,
    norm_offset=1.0,
)

# By config.json's model_type.
ARCHITECTURES = {
    "mixtral": Architecture(
        _common(1e-5, 1e6, 131072, sliding_window=None),
        layer_type=lambda config, layer: FULL if config.get("sliding_window") is None else SLIDING,
    ),
    "qwen2_moe": Architecture(
        _common(1e-6, 1e4, 32768, **_QWEN_WINDOW, qkv_bias=True), layer_type=_qwen2_layer, reads_layer_types=True
    ),
    "qwen3_moe": Architecture(
        _common(1e-6, 1e4, 32768, **_QWEN_WINDOW, attention_bias=False), {"use_qk_norm": True}, _qwen3_layer
    ),
    "qwen3_next": replace(_QWEN3_5, grouped_delta=True),
    "qwen3_5_moe_text": _QWEN3_5,
    "olmoe": Architecture(_common(1e-5, 1e4, 4096, attention_bias=False, clip_qkv=None), _WHOLE_QK_NORM),
    "ernie4_5_moe": Architecture(_common(1e-5, 5e5, 131072, tie_word_embeddings=True), {"rope_interleave": True}),
    "deepseek_v2": Architecture(_common(1e-6, 1e4, 2048, **_LATENT), {"rope_interleave": True}),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": Architecture(
        _common(1e-5, 1e4, 131072, attention_bias=False, use_qk_norm=False, partial_rotary_factor=0.5),
        output_bias=False,
    ),
    "minimax_m2": Architecture(
        _common(1e-6, 5e6, 196608, head_dim=128, partial_rotary_factor=None, rotary_dim=None),
        _WHOLE_QK_NORM,
    ),
    "granitemoe": Architecture(
        _common(1e-6, 1e4, 2048, attention_bias=False)
        | dict.fromkeys(("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
    ),
    "gpt_oss": Architecture(
        _common(1e-5, 1.5e5, 131072, head_dim=64, attention_bias=True, sliding_window=128)
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        },
        layer_type=lambda config, layer: FULL if layer % 2 else SLIDING,
        reads_layer_types=True,
        sinks=True,
    ),
}
