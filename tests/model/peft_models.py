"""A script in which PEFT makes adapters for small random models, and runs ours. It has a process to itself.

FOLDER: saves each model, with PEFT's adapters and their logits. It then waits for a line, and runs each folder `ours*`.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from cases import ADAPTED, CASES, COMMON, PEFT_OPTIONS
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers_models import save_random

IDS = torch.arange(22).reshape(2, 11) * 7 % COMMON["vocab_size"]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def save_logits(model, folder):
    np.savez(folder / "expected.npz", ids=IDS.numpy(), logits=model.eval()(IDS).logits.numpy())


def make(folder, name):
    model = get_peft_model(load(folder), LoraConfig(**PEFT_OPTIONS[name]))
    for key, tensor in model.named_parameters():
        if "lora_B" in key:
            tensor.normal_(std=0.1)
    model.save_pretrained(folder / name)
    save_logits(model, folder / name)


def main(root):
    for case, adapters in ADAPTED.items():
        torch.manual_seed(0)
        save_random(*CASES[case][:2], root / case)
        for name in adapters:
            make(root / case, name)
    print("saved", flush=True)
    input()
    warnings.filterwarnings("error", ".*missing adapter keys")
    for adapter in root.glob("*/ours*"):
        save_logits(PeftModel.from_pretrained(load(adapter.parent), adapter), adapter)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        main(Path(sys.argv[1]))
