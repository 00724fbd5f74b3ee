"""A script that runs transformers. It has a process to itself, since PyTorch and Paddle bring rival libraries.

tiny FOLDER: saves a small model of each family, and what its MoE blocks make of some tokens.
greedy MODEL COUNT PROMPT...: prints each prompt with its continuation as JSON, and the perplexity of the last.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HIDDEN, WIDTH = 128, 64
COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPARSE = {"moe_intermediate_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 4}
GROUPED = SPARSE | {"n_routed_experts": 8, "num_experts_per_tok": 3, "first_k_dense_replace": 2}
QWEN = SPARSE | {"num_experts": 5, "num_experts_per_tok": 2}
RANKS = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_NEXT = QWEN | DELTA | {"shared_expert_intermediate_size": 96, "head_dim": 16}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16}
LISTED = {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"]}
GRANITE_SHARED = {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 96}
MODELS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 96, "decoder_sparse_step": 2},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0, 2]},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "hidden_act": "gelu"},
    "ernie4_5_moe": SPARSE | {"moe_num_experts": 6, "moe_k": 2, "moe_num_shared_experts": 2, "moe_layer_end_index": 2},
    "deepseek_v3": GROUPED | RANKS | {"n_group": 4, "topk_group": 2},
    "glm4_moe": GROUPED | {"n_shared_experts": 2, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "qwen3_next": QWEN_NEXT | {"mlp_only_layers": [1, 2]},
    "qwen3_5_moe_text": QWEN_NEXT | {"num_hidden_layers": 2},
    "deepseek_v2": GROUPED
    | RANKS
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 16.0},
    "minimax_m2": {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v32": GROUPED | RANKS | INDEXER | LISTED | {"n_group": 2, "topk_group": 1},
    "glm4_moe_lite": GROUPED | RANKS | LISTED,
    "glm_moe_dsa": GROUPED | RANKS | INDEXER,
    "dots1": GROUPED | {"n_shared_experts": 2},
    "solar_open": GROUPED | {"num_hidden_layers": 2, "first_k_dense_replace": 0, "head_dim": 16},
    "exaone_moe": QWEN | LISTED | {"num_experts": 8, "n_group": 4, "topk_group": 2, "num_shared_experts": 2},
    "nemotron_h": GROUPED
    | {"layers_block_type": ["full_attention", "moe", "mlp", "moe"], "moe_shared_expert_intermediate_size": 96}
    | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "head_dim": 16},
    "hunyuan_v1_moe": {"num_experts": 5, "moe_topk": [2, 2], "head_dim": 16},
    "lfm2_moe": QWEN | {"layer_types": ["conv", "full_attention"] * 2, "routed_scaling_factor": 1.5},
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 3},
    "granitemoeshared": GRANITE_SHARED,
    "granitemoe_swa": GRANITE_SHARED,
    "granitemoehybrid": GRANITE_SHARED | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}
KIMI_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# Models with a vision tower: the configs of their language model and of the tower.
NESTED = {
    "qwen3_5_moe": (MODELS["qwen3_5_moe_text"], QWEN_VISION),
    "qwen3_vl_moe": (QWEN | {"mlp_only_layers": [0, 3]}, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "glm4v_moe": (GROUPED, QWEN_VISION),
    "kimi_k25": (MODELS["deepseek_v3"], KIMI_VISION),
}


def moe_blocks(model):
    blocks = {name: block for name, block in model.named_modules() if hasattr(block, "experts")}
    return {int(re.search(r"layers\.(\d+)", name)[1]): block for name, block in blocks.items()}


def shared_beside(model, number):
    """Granite's decoder layer adds its shared expert's result to that of its block."""
    return dict(model.named_modules()).get(f"model.layers.{number}.shared_mlp")


def random_model(model_type, **changes):
    if model_type in NESTED:
        text, vision = NESTED[model_type]
        config = AutoConfig.for_model(model_type, text_config=COMMON | text, vision_config=dict(vision))
        model = AutoModelForImageTextToText.from_config(config).eval()
    else:
        config = AutoConfig.for_model(model_type, **COMMON | MODELS[model_type] | changes)
        model = AutoModelForCausalLM.from_config(config).eval()
    blocks = moe_blocks(model)
    for block in filter(None, [*blocks.values(), *(shared_beside(model, number) for number in blocks)]):
        for tensor in block.state_dict().values():
            tensor.normal_(std=0.3 if model_type == "gpt_oss" else 0.1)  # enough to reach gpt-oss's clamps
    return model


def save_outputs(model, folder):
    x, arrays = torch.randn(1, 24, HIDDEN), {}
    for number, block in moe_blocks(model).items():
        y, shared = block(x), shared_beside(model, number)
        y = (y[0] if isinstance(y, tuple) else y) + (shared(x) if shared else 0)
        arrays[str(number)] = y.reshape(-1, HIDDEN).numpy()
    np.savez(folder / "expected.npz", x=x[0].numpy(), **arrays)


def save_encoded(source, folder, encode, quantization):
    """transformers encodes only on a GPU, but decodes anywhere: `encode` gives tensors and its decoding of them."""
    model, stored = AutoModelForCausalLM.from_pretrained(source), {}
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        encoded, decoded = encode(name, tensor) or ({name: tensor}, tensor)
        stored, tensors[name] = stored | encoded, decoded.float().contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_outputs(AutoModelForCausalLM.from_pretrained(folder), folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def as_mxfp4(name, tensor):
    if name.endswith("_proj"):
        experts, rows, columns = tensor.shape
        blocks = torch.randint(256, (experts, columns, rows // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def as_fp8(name, tensor):
    if "experts" in name:
        values = (tensor * 500).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(len(tensor) // 16, tensor.shape[1] // 32)) / 500
        decoded = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
        return {name: values, f"{name}_scale_inv": scales}, decoded


def save_mixed(folder):
    """As ERNIE is published: bfloat16 but for the router. The tokens are exact in both 16-bit types."""
    options = {"hidden_size": 64, "moe_intermediate_size": 64, "moe_num_experts": 64, "moe_k": 6}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("ernie4_5_moe", **COMMON | options)).bfloat16()
    router = model.model.layers[1].mlp.gate.float()
    router.weight.normal_(std=0.1)
    model.save_pretrained(folder)
    x = torch.randint(-127, 128, (1024, 64)) / 64
    np.savez(folder / "routing.npz", x=x.numpy(), ids=router(x)[2].numpy())


def tiny(root):
    root = Path(root)
    torch.manual_seed(0)
    for model_type in (*MODELS, *NESTED):
        model = random_model(model_type)
        variants = {"": {}, "-sharded": {"max_shard_size": "200KB"}, "-stacked": {"save_original_format": False}}
        for suffix, options in variants.items():
            model.save_pretrained(root / f"{model_type}{suffix}", **options)
            save_outputs(model, root / f"{model_type}{suffix}")
        chosen = COMMON | (MODELS.get(model_type) or NESTED[model_type][0])
        aliases = model.config.get_text_config().attribute_map  # it saves some keys under another name
        (root / model_type / "chosen.json").write_text(json.dumps([*chosen, *filter(None, map(aliases.get, chosen))]))
    model = random_model("gpt_oss", swiglu_limit=2.5, swiglu_alpha=1.25)
    model.save_pretrained(root / "gpt_oss-limit")
    save_outputs(model, root / "gpt_oss-limit")
    save_encoded(root / "gpt_oss", root / "gpt_oss-mxfp4", as_mxfp4, {"quant_method": "mxfp4"})
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    save_encoded(root / "deepseek_v3", root / "deepseek_v3-fp8", as_fp8, fp8)
    save_mixed(root / "ernie4_5_moe-mixed")


def greedy(name, count, *prompts):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = []
    for prompt in prompts:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=int(count))[0]
        texts.append(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
    ids = tokenizer(texts[-1], return_tensors="pt").input_ids
    print(json.dumps({"texts": texts, "perplexity": model(ids, labels=ids).loss.exp().item()}))


if __name__ == "__main__":
    with torch.no_grad():
        {"tiny": tiny, "greedy": greedy}[sys.argv[1]](*sys.argv[2:])
