"""A one-layer Qwen2-MoE with a shared expert, in floats or with random GPTQ tensors. The oracles import this too."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

HIDDEN, WIDTH, SHARED, EXPERTS, VOCABULARY = 128, 192, 128, 3, 32  # the width ends in half a block of 128
CONFIG = {
    "model_type": "qwen2_moe",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": SHARED,
    "intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
LAYER = "model.layers.0"
_MLPS = {f"experts.{e}": WIDTH for e in range(EXPERTS)} | {"shared_expert": SHARED}
# The layers that quantisers take, with their outputs and inputs.
LINEARS = {f"{LAYER}.self_attn.{name}_proj": (64 if name in "kv" else HIDDEN, HIDDEN) for name in "qkvo"} | {
    f"{LAYER}.mlp.{mlp}.{name}_proj": (HIDDEN, width) if name == "down" else (width, HIDDEN)
    for mlp, width in _MLPS.items()
    for name in ("gate", "up", "down")
}
IDS = np.arange(40).reshape(2, 20) * 7 % VOCABULARY


def generator(*names):
    """NumPy promises never to change this one's numbers."""
    return np.random.RandomState(zlib.crc32(" ".join(names).encode()))


def float_tensors():
    shapes = LINEARS | dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shapes |= {f"{LAYER}.mlp.gate": (EXPERTS, HIDDEN), f"{LAYER}.mlp.shared_expert_gate": (1, HIDDEN)}
    shapes |= dict.fromkeys(("model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"), (HIDDEN,))
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in LINEARS.items() if name[-7:-5] in (".q", ".k", ".v")}
    return {
        name: generator(name).normal("norm" in name, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
    }


def save(folder, tensors, quantization=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.array(array, order="C") for name, array in tensors.items()}, folder / "model.safetensors")
    return folder


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
_EIGHT_BITS = {"bits": 8, "group_size": 32}
_SECOND_UP = f"{LAYER}.mlp.experts.1.up_proj"
# For each case: its config, the version of GPTQ, and the settings of layers whose names end so.
GPTQ_CASES = {
    "v1": (_GPTQ, 1, {}),
    "v1-symmetric": (_GPTQ | {"sym": True, "group_size": 128}, 1, {}),
    "v1-columns": (_GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq"}, 1, {}),
    "v2": (_GPTQ | {"group_size": 32, "format": "gptq_v2"}, 2, {}),
    "v2-8-bits": (_GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, 2, {}),
    "desc_act": (_GPTQ | {"desc_act": True, "group_size": 32}, 1, {}),
    "dynamic": (
        _GPTQ | {"dynamic": {r"+:.*\.1\.up_proj": _EIGHT_BITS, "-:(.*)*self_attn(.*)*x": {}}},
        1,
        {_SECOND_UP: _EIGHT_BITS},
    ),
    "auto-round": (_AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}}, 1, {}),
    "auto-round-v2": (
        _AUTO_ROUND | {"sym": False, "packing_format": "auto_round", "extra_config": {"down_proj": {"bits": 8}}},
        2,
        {"down_proj": {"bits": 8}},
    ),
}


def gptq_settings(case, name):
    config, _, special = GPTQ_CASES[case]
    return config | next((keys for ending, keys in special.items() if name.endswith(ending)), {})


def gptq_layer(case, name):
    """Random bytes, but for zero points that the version cannot hold. Half of the scales are negative."""
    settings, version, (outputs, inputs), random = (
        gptq_settings(case, name),
        GPTQ_CASES[case][1],
        LINEARS[name],
        generator(case, name),
    )
    bits, size = settings["bits"], inputs if settings["group_size"] < 0 else settings["group_size"]
    groups = np.arange(inputs, dtype=np.int32) // size
    shape = groups[-1] + 1, outputs
    zeros = np.full(shape, 2 ** (bits - 1)) if settings["sym"] else random.randint(2 - version, 2**bits, shape)
    zeros = (zeros - (2 - version)).astype(np.uint8)
    if settings.get("desc_act"):  # layers with the same inputs get the same order
        groups = generator(name.replace("up_proj", "gate_proj")).permutation(groups)
    return {
        "qweight": random.randint(0, 256, (inputs * bits // 32, 4 * outputs), np.uint8).view(np.int32),
        "qzeros": (zeros[:, 0::2] | zeros[:, 1::2] << 4 if bits == 4 else zeros).view(np.int32),
        "scales": (random.uniform(0.1, 0.3, shape) * random.choice([-1, 1], shape) / 2**bits).astype(np.float16),
    } | ({"g_idx": groups} if settings["quant_method"] == "gptq" else {})


def gptq_tensors(case):
    tensors = {name: array for name, array in float_tensors().items() if name.removesuffix(".weight") not in LINEARS}
    return tensors | {f"{name}.{part}": array for name in LINEARS for part, array in gptq_layer(case, name).items()}


def probe(name):
    """A token for a layer."""
    return generator("probe", name).normal(size=(1, LINEARS[name][1])).astype(np.float32)
