"""Small models to compare with transformers: the model type, its settings, and edits to the config that it saves."""

COMMON = {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 50,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": 4}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
DELTA = QWEN | {
    "shared_expert_intermediate_size": 16,
    "head_dim": 16,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
GROUPED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
ERNIE = {"moe_num_experts": 4, "moe_intermediate_size": 16, "moe_num_shared_experts": 1}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 8]}}


def older(scaling=None, **others):
    """The keys that transformers 4 wrote, as most published configs have them."""
    return {"rope_parameters": "absent", "layer_types": "absent", "rope_theta": 500, "rope_scaling": scaling, **others}


CASES = {
    "mixtral": ("mixtral", LOCAL, {}),
    "mixtral-window": (
        "mixtral",
        LOCAL | {"sliding_window": 9, "head_dim": 12},
        older({"type": "linear", "factor": 2}),
    ),
    "qwen2_moe": ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 8, "decoder_sparse_step": 2}, {}),
    "qwen2_moe-window": ("qwen2_moe", QWEN | WINDOW | {"shared_expert_intermediate_size": 8}, older()),
    "qwen3_moe": ("qwen3_moe", QWEN | {"head_dim": 16, "mlp_only_layers": [0], "hidden_act": "gelu"}, {}),
    "qwen3_moe-yarn": ("qwen3_moe", QWEN | WINDOW | {"attention_bias": True, "tie_word_embeddings": True}, older(YARN)),
    "qwen3_next": ("qwen3_next", DELTA | {"attention_bias": True}, older(full_attention_interval=2)),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA, {}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA | {"linear_conv_kernel_dim": 2}, {}),
    "olmoe": ("olmoe", {"num_experts": 4, "clip_qkv": 1.0}, {}),
    "ernie4_5_moe": ("ernie4_5_moe", ERNIE, {}),
    "ernie4_5_moe-untied": ("ernie4_5_moe", ERNIE | {"tie_word_embeddings": False, "head_dim": 16}, older()),
    "deepseek_v2": ("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy"}, {}),
    "deepseek_v2-lite": (
        "deepseek_v2",
        LATENT | {"q_lora_rank": None, "attention_bias": True},
        older(YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}),
    ),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_interleave": False, "attention_bias": True}, {}),
    "deepseek_v3-fp8": ("deepseek_v3", LATENT | {"qk_nope_head_dim": 8, "v_head_dim": 8}, FP8),
    "kimi_k2": (
        "deepseek_v3",
        LATENT | {"n_group": 1},
        older(YARN | {"beta_fast": 1, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0.5}, model_type="kimi_k2"),
    ),
    "glm4_moe": ("glm4_moe", GROUPED | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}, {}),
    "glm4_moe-air": ("glm4_moe", GROUPED, older(partial_rotary_factor=0.5)),
    "minimax_m2": ("minimax_m2", LOCAL | {"head_dim": 16}, older(rotary_dim=8, qk_norm_type="per_layer")),
    "granitemoe": ("granitemoe", LOCAL | GRANITE | {"tie_word_embeddings": True}, {}),
    "gpt_oss": ("gpt_oss", LOCAL | {"head_dim": 16, "sliding_window": 8}, {}),
}

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PEFT_OPTIONS = {
    "stacked": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "target_parameters": STACKS},
    "all-linear": {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"},
    "up": {"r": 2, "target_modules": [], "target_parameters": STACKS[:1]},
    "down": {"r": 2, "target_modules": [], "target_parameters": [f"1.mlp.{STACKS[1]}"]},
    "head": {"r": 2, "target_modules": ["lm_head"], "target_parameters": ["router.weight"]},
    "patterns": {
        "r": 2,
        "use_rslora": True,
        "target_modules": ["k_proj", "o_proj", "shared_expert.up_proj"],
        "target_parameters": [*STACKS, "gate.weight"],
        "rank_pattern": {"k_proj": 5, r"layers\.1\..*down_proj": 4, "gate.weight": 1},
        "alpha_pattern": {"gate_up_proj": 3, r"^model.layers.0.self_attn.o_proj": 20},
    },
}
# A case for each family, with the adapters that PEFT makes for it.
ADAPTED = {model_type: ["all-linear"] for model_type, _, _ in CASES.values()} | {
    "mixtral": ["all-linear", "stacked", "up", "down"],
    "qwen2_moe": ["all-linear", "patterns"],
    "granitemoe": ["stacked", "head"],
    "gpt_oss": ["stacked", "down", "head"],
}
