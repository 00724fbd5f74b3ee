"""Random checkpoints that need no transformers: a family for each kind of attention."""

import numpy as np

from tests.support import checkpoints
from tests.support.tensors import rounded

HIDDEN, VOCABULARY, CONTEXT, EXPERTS = 64, 40, 400, 4
_COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "moe_intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
}
CONFIGS = {
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_use_aux_free": False},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "sliding_window": 5},
    "deepseek_v2": {"n_routed_experts": EXPERTS, "n_shared_experts": 0, "num_key_value_heads": 4}
    | dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 16),
    "qwen3_next": {"num_experts": EXPERTS, "shared_expert_intermediate_size": 0, "head_dim": 16}
    | {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


def _named(prefix, shapes, suffix=""):
    return {f"{prefix}{name}{suffix}": shape for name, shape in shapes.items()}


def _attention(family, layer):
    shapes = {"q_proj": (64, HIDDEN), "k_proj": (32, HIDDEN), "v_proj": (32, HIDDEN), "o_proj": (HIDDEN, 64)}
    if family == "qwen3_next" and layer == 0:
        weights = {"in_proj_qkvz": (192, HIDDEN), "in_proj_ba": (8, HIDDEN), "conv1d": (128, 1, 4), "norm": (16,)}
        weights["out_proj"] = (HIDDEN, 64)
        return _named("linear_attn.", _named("", weights, ".weight") | {"A_log": (4,), "dt_bias": (4,)})
    if family == "qwen3_next":
        shapes |= {"q_proj": (128, HIDDEN), "q_norm": (16,), "k_norm": (16,)}
    if family == "deepseek_v2":
        shapes = {"q_a_proj": (16, HIDDEN), "q_a_layernorm": (16,), "q_b_proj": (128, 16), "o_proj": (HIDDEN, 64)}
        shapes |= {"kv_a_proj_with_mqa": (32, HIDDEN), "kv_a_layernorm": (16,), "kv_b_proj": (128, 16)}
    others = {f"{name}.bias": shape[:1] for name, shape in shapes.items()} | {"sinks": (4,)}
    return _named("self_attn.", _named("", shapes, ".weight") | (others if family == "gpt_oss" else {}))


def _mlp(family, layer):
    if family == "gpt_oss":
        experts = {"gate_up_proj": (EXPERTS, HIDDEN, 2 * HIDDEN), "gate_up_proj_bias": (EXPERTS, 2 * HIDDEN)}
        experts |= {"down_proj": (EXPERTS, HIDDEN, HIDDEN), "down_proj_bias": (EXPERTS, HIDDEN)}
        return {"router.weight": (EXPERTS, HIDDEN), "router.bias": (EXPERTS,), **_named("experts.", experts)}
    dense = {f"{name}_proj.weight": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
    if family == "ernie4_5_moe" and layer == 0:
        return dense
    experts = {f"experts.{e}.{name}": shape for e in range(EXPERTS) for name, shape in dense.items()}
    return {"gate.weight": (EXPERTS, HIDDEN), **experts}


def random_tensors(family="ernie4_5_moe", dtype="float32"):
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if family != "ernie4_5_moe":  # which ties it
        shapes["lm_head.weight"] = (VOCABULARY, HIDDEN)
    for layer in range(2):
        norms = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (HIDDEN,))
        shapes |= _named(
            f"model.layers.{layer}.", norms | _attention(family, layer) | _named("mlp.", _mlp(family, layer))
        )
    generator = np.random.default_rng(0)
    return {
        name: rounded(generator.normal("norm" in name and family != "qwen3_next", 0.125, shape), dtype)
        for name, shape in shapes.items()
    }


def save(folder, family="ernie4_5_moe", tensors=None, **changes):
    config = {"model_type": family} | _COMMON | CONFIGS[family] | changes
    return checkpoints.save(folder, tensors or random_tensors(family), config, sharded=False)


def random_ids(*shape):
    return np.random.default_rng(shape).integers(VOCABULARY, size=shape)


def with_trained_adapters(model, *arguments, **options):
    """They are random, the same in each call, and change the logits."""
    generator = np.random.default_rng(0)
    for factor in model.add_lora(*arguments, **options).parameters():
        if not factor.stop_gradient:
            factor.set_value(generator.normal(0, 0.1, factor.shape).astype(np.float32))
    return model
