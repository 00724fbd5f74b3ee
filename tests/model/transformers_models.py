"""A script that saves small random models with transformers, each with its logits and gradients for some ids.

It has a process to itself, since PyTorch and Paddle bring rival libraries.

tiny FOLDER: a folder for each of the cases.
published NAME FILE: the logits of a published model, and its greedy continuation.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from cases import CASES, COMMON
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

TOKENS = 75  # past the windows, a chunk of the delta rule and the cache's first size


def save_random(model_type, settings, folder):
    if model_type == "qwen3_5_moe":  # as published: with a vision tower
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        config = AutoConfig.for_model(model_type, text_config=COMMON | settings, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | settings))
    for name, tensor in model.state_dict().items():
        mean = tensor.mean().item() if "norm" in name else 0  # 1, or 0 where the model adds the 1
        tensor.normal_(mean, std=1 if "sinks" in name or "A_log" in name else 0.2)
    model.save_pretrained(folder)
    return type(model)


def save_results(model, folder):
    ids = torch.randint(COMMON["vocab_size"], (2, TOKENS))
    with torch.enable_grad():
        logits = model(ids).logits
        logits.square().mean().backward()
    (gradient,) = (p.grad for name, p in model.named_parameters() if name.endswith("layers.0.input_layernorm.weight"))
    np.savez(folder / "expected.npz", ids=ids.numpy(), logits=logits.detach().numpy(), gradient=gradient.numpy())


def as_fp8(tensors):
    """transformers encodes only on a GPU, but decodes anywhere. Returns the tensors, and its decoding of them."""
    stored, decoded = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if "proj" in name:
            stored[name] = (tensor * 300).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales = (0.5 + torch.rand(len(tensor) // 4, tensor.shape[1] // 8)) / 300
            decoded[name] = Fp8Dequantize(None)._dequantize_one(stored[name], scales, torch.float32)
    return stored, decoded


def edit_config(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))


def tiny(root):
    for name, (model_type, settings, edits) in CASES.items():
        torch.manual_seed(0)
        folder = Path(root, name)
        kind, file = save_random(model_type, settings, folder), folder / "model.safetensors"
        # These two are beyond transformers on a CPU, so they change after it has run.
        late = {key: value for key, value in edits.items() if key in ("quantization_config", "model_type")}
        edit_config(folder, {key: value for key, value in edits.items() if key not in late})
        if "quantization_config" in late:
            stored, decoded = as_fp8({name: tensor.clone() for name, tensor in load_file(file).items()})
            save_file(decoded, file, {"format": "pt"})
        save_results(kind.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager"), folder)
        if "quantization_config" in late:
            save_file(stored, file, {"format": "pt"})
        edit_config(folder, late)


def published(name, file):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)("The three largest cities of France are", return_tensors="pt").input_ids
    text = model.generate(ids, do_sample=False, max_new_tokens=8)
    np.savez(file, prompt=ids.numpy(), ids=text.numpy(), logits=model(text).logits.numpy())


if __name__ == "__main__":
    torch.set_num_threads(1)  # on a busy machine, more would only wait for each other
    with torch.no_grad():
        {"tiny": tiny, "published": published}[sys.argv[1]](*sys.argv[2:])
