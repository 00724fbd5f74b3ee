"""A script that saves small quantised models, and beside each its decompressed twin with transformers' logits.

compressed-tensors quantises and decompresses its own. For the other schemes it and transformers decode random codes.
It has a process to itself, since PyTorch and Paddle bring rival libraries.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor, NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert import AutoAWQConverter, FP8BlockDequantizer, ModelOptNvfp4Converter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from small_qwen import CONFIG, IDS, LINEARS, VOCABULARY, float_tensors
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn


def group(weights=None, preset=None, targets=("Linear",), activations=None):
    stated = {"targets": list(targets), "weights": weights, "input_activations": activations}
    return preset_name_to_scheme(preset, list(targets)) if preset else stated


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "int4": [group(INT4)],
    "int4-asymmetric": [group(INT4 | {"group_size": 64, "symmetric": False, "actorder": "weight"})],
    "int8-channel": [group({"num_bits": 8, "strategy": "channel", "symmetric": False})],
    "int8-tensor": [group({"num_bits": 8, "strategy": "tensor"}, activations={"num_bits": 8, "symmetric": False})],
    "w8a8": [group(preset="W8A8")],
    "fp8-tensor": [group(preset="FP8")],
    "fp8-channel": [group(preset="FP8_DYNAMIC")],
    "fp8-block": [group(preset="FP8_BLOCK")],
    "mxfp4": [group(preset="MXFP4A16")],
    "mxfp8": [group(preset="MXFP8A16")],
    "nvfp4": [group(preset="NVFP4")],
    "mixed": [
        group(preset="FP8_BLOCK", targets=["re:.*(self_attn|shared_expert).*"]),
        group(preset="NVFP4A16", targets=[r"re:.*experts\.\d+\.(gate|up)_proj"]),
        group(INT4, targets=[r"re:.*experts\.\d+\.down_proj"]),
    ],
}


def floats():
    return {name: torch.from_numpy(array) for name, array in float_tensors().items()}


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def save_both(folder, stored, decoded, changes, config=CONFIG):
    save(folder, stored, config | changes)
    twin = folder.with_name(f"{folder.name}-decoded")
    save(twin, {name: tensor.float() for name, tensor in decoded.items()}, config)
    model = AutoModelForCausalLM.from_pretrained(twin, attn_implementation="eager", experts_implementation="eager")
    np.save(twin / "logits.npy", model(torch.from_numpy(IDS)).logits.numpy())


def linear_layers(tensors):
    """transformers stacks its experts, so quantisers work on a copy of the model that has a Linear for each."""
    root = torch.nn.Module()
    for name, (outputs, inputs) in LINEARS.items():
        parent, (*path, last) = root, name.split(".")
        for part in path:
            parent.add_module(part, getattr(parent, part, None) or torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, torch.nn.Linear(inputs, outputs, bias=False))
        getattr(parent, last).weight.copy_(tensors[f"{name}.weight"])
    return root


def observe(layer):
    """What llm-compressor's min-max observer does."""
    arguments, weight, global_scale = layer.quantization_scheme.weights, layer.weight, None
    grid = (*layer.weight_scale.shape, 1)[:2]
    sizes = arguments.block_structure or [size // count for size, count in zip(weight.shape, grid, strict=True)]
    highest, lowest = (sign * torch.max_pool2d(sign * weight[None], sizes, ceil_mode=True)[0] for sign in (1, -1))
    if hasattr(layer, "weight_global_scale"):
        # A power of two, which the decompressor's bfloat16 does not round. Gate and up mostly get different ones.
        global_scale = (generate_gparam(weight.min(), weight.max()).log2().floor() - torch.randint(4, [1])).exp2()
        layer.weight_global_scale.copy_(global_scale)
    scale, zero_point = calculate_qparams(lowest, highest, arguments, global_scale)
    layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
    layer.weight_zero_point.copy_(zero_point.reshape(layer.weight_scale.shape))


def save_compressed(folder, groups):
    tensors = floats()
    model = linear_layers(tensors)
    config = QuantizationConfig(config_groups={f"group_{number}": each for number, each in enumerate(groups)})
    apply_quantization_config(model, config)
    for name in LINEARS:
        observe(model.get_submodule(name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    others = {name: tensor for name, tensor in tensors.items() if name.removesuffix(".weight") not in LINEARS}
    stored = others | {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save(folder, stored, CONFIG)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    decoded = others | {f"{name}.weight": model.get_submodule(name).weight for name in LINEARS}
    save_both(folder, stored, decoded, json.loads((folder / "config.json").read_text()))


def save_random(folder, encode, changes):
    """`encode` gives a layer's tensors, by their own names, and the oracle's weight for them."""
    stored, decoded = floats(), floats()
    for name, shape in LINEARS.items():
        tensors, decoded[f"{name}.weight"] = encode(name, *shape)
        del stored[f"{name}.weight"]
        stored |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}
    save_both(folder, stored, decoded, changes)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def converted(converter, name, tensors):
    result = converter.process({f"{name}.{part}": tensor.clone() for part, tensor in tensors.items()})
    return {key.removeprefix(f"{name}."): tensor for key, tensor in result.items()}


def block_fp8(kind, scale_name="weight_scale_inv"):
    def encode(name, outputs, inputs):
        weight, grid = (torch.randn(outputs, inputs) * 50).to(FP8), (-(-outputs // 128), -(-inputs // 128))
        exponents = torch.randint(116, 119, grid, dtype=torch.uint8)
        scale = ((0.5 + torch.rand(grid)) / 500).to(kind) if kind.itemsize > 1 else exponents.view(torch.float8_e8m0fnu)
        tensors = {"weight": weight, "weight_scale_inv": scale}
        decoded = converted(FP8BlockDequantizer(dtype=torch.float32), name, tensors)["weight"]
        return {"weight": weight, scale_name: scale.view(kind)}, decoded

    return encode


def deepseek_v4(name, outputs, inputs):
    if ".experts." not in name:
        return block_fp8(torch.float8_e8m0fnu, "scale")(name, outputs, inputs)
    weight = random_bytes(outputs, inputs // 2).view(torch.int8)
    scale = torch.randint(120, 124, (outputs, inputs // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": weight, "scale": scale}, Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32)


def modelopt(name, outputs, inputs):
    tensors = {
        "weight": random_bytes(outputs, inputs // 2),
        "weight_scale": (100 + 300 * torch.rand(outputs, inputs // 16)).to(FP8),
        "weight_scale_2": torch.tensor(2.0 ** (-12 - 2 * ("up" in name))),
        "input_scale": torch.tensor(0.01),
    }
    renamed = converted(ModelOptNvfp4Converter(targets=[name]), name, tensors)
    return tensors, NVFP4PackedCompressor.decompress(renamed, group(preset="NVFP4"))["weight"]


def awq(name, outputs, inputs):
    tensors = {
        "qweight": random_bytes(inputs, outputs // 2).view(torch.int32),
        "qzeros": random_bytes(inputs // 64, outputs // 2).view(torch.int32),
        "scales": ((0.5 + torch.rand(inputs // 64, outputs)) / 64).half(),
    }
    converter = AutoAWQConverter(group_size=64)
    (scheme,) = converter.update_config(None).config_groups.values()
    renamed = converted(converter, name, tensors | {"scales": tensors["scales"].float()})
    return tensors, PackedQuantizationCompressor.decompress(renamed, scheme)["weight"]


def save_gpt_oss(folder):
    sizes = {"hidden_size": 192, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_oss", **sizes, num_local_experts=6))
    for name, tensor in model.state_dict().items():
        tensor.normal_("norm" in name, 0.1)
    model.save_pretrained(folder)
    decoded = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = {name: tensor for name, tensor in decoded.items() if not name.endswith("_proj")}
    for name in sorted(decoded.keys() - stored.keys()):
        experts, inputs, outputs = decoded[name].shape
        blocks = stored[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales)
    config = json.loads((folder / "config.json").read_text())
    save_both(folder, stored, decoded, {"quantization_config": {"quant_method": "mxfp4"}}, config)


def main(root):
    for name, groups in COMPRESSED.items():
        save_compressed(root / f"compressed-{name}", groups)
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    for kind in ("float32", "bfloat16", "uint8"):
        save_random(root / f"fp8-{kind}", block_fp8(getattr(torch, kind)), {"quantization_config": fp8})
    save_random(root / "deepseek-v4", deepseek_v4, {"quantization_config": fp8, "expert_dtype": "fp4"})
    save_random(
        root / "modelopt", modelopt, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    )
    keys = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 64, "zero_point": True}
    save_random(root / "awq", awq, {"quantization_config": keys})
    save_gpt_oss(root / "gpt-oss")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        main(Path(sys.argv[1]))
