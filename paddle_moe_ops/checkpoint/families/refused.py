"""The MoE families of transformers 5.27 that have no row, and what is missing for each."""

_MODEL_TYPES = {
    "a SwiGLU that clamps as gpt-oss's does but adds no 1 to its up half": ("glm5_next", "hy_v4", "hy_v4_vl"),
    "a SwiGLU that clamps after the SiLU, with a limit for each layer": ("bailing_hybrid", "step3p5", "step3p7"),
    "a soft-capped SwiGLU": ("inkling2", "inkling2_loop"),
    "routing by token id, scores of sqrt(softplus), and a clamped SwiGLU that adds no 1": ("deepseek_v4",),
    "routing by token type, to text or vision experts": ("ernie4_5_vl_moe",),
    "routing by product keys": ("doge",),
    "routing by SparseMixer": ("phimoe",),
    "a selection bias that is added before the sigmoid": ("kolibri1", "kolibri1_1"),
    "a soft cap on the router's logits": ("laguna",),
    "a router that is an MLP, with a state from the layer before": ("zaya",),
    "a norm before the router and a scale for each expert": ("gemma4", "diffusion_gemma"),
    "a router that also weights the shared experts": ("inkling", "inkling_mm_model"),
    "routing weights that scale the experts' inputs": ("llama4",),
    "experts that return their input": ("longcat_flash",),
    "a norm on each expert's output": ("ergo",),
    "experts in a latent space, with a norm on each one's output": ("muse_spark",),
    "a norm on the block's output": ("axk1",),
    "a bias on the block's output, and experts in attention": ("jetmoe",),
    "the mean of the shared and the routed experts' outputs": ("cohere2_moe",),
    "a capacity that drops tokens, and an encoder's blocks": ("nllb-moe", "switch_transformers"),
    "experts that are chosen by data set": ("vitpose_backbone",),
    "only a row that reads its config keys and tensor names": (
        *("afmoe", "aria", "axk2", "beam", "dbrx", "deepseek_ocr2", "dots3_note", "flint", "hy_v3", "jamba"),
        *("kimi_linear", "lara_mini", "mellum", "mimo_v2_flash", "minicpm5_moe", "minimax", "minimax_m3_vl"),
        *("mistral4", "mistral_large4", "openai_privacy_filter", "param2moe", "qwen3_omni_moe"),
        *("qwen3_omni_moe_thinker", "qwen4_exp", "qwen4_moe", "sarvam_mla", "sarvam_moe", "unlimited_ocr"),
    ),
}
# By model_type, without any "_text" at its end.
REFUSED = {model_type: missing for missing, model_types in _MODEL_TYPES.items() for model_type in model_types}
