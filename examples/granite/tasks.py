"""What the example does with the model: generate, measure perplexity and collect calibration states."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

from examples.granite.model import Cache, Granite

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = Path(__file__).with_name("texts")
WINDOW = 512  # tokens that are read together; a window does not see the one before it


def find_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))


def windows(tokenizer: Tokenizer, text: Path) -> list[list[int]]:
    ids = tokenizer.encode(text.read_text(encoding="utf-8-sig")).ids
    if len(ids) < 2:
        raise ValueError(f"{text} has fewer than two tokens")
    return [ids[first : first + WINDOW] for first in range(0, len(ids) - 1, WINDOW)]


def generate(model: Granite, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest token each time, going on past the end-of-text token."""
    cache: Cache = {}
    ids = prompt
    for _ in range(count):
        with paddle.no_grad():
            ids = [int(model.logits(model(ids, cache)[-1:]).argmax())]
        yield ids[0]


@paddle.no_grad()
def perplexity(model: Granite, text: list[list[int]]) -> float:
    loss = 0.0
    for ids in tqdm(text, "perplexity", unit="window", leave=False):
        logits = model.logits(model(ids[:-1], {}))
        loss += float(paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(ids[1:]), reduction="sum"))
    return math.exp(loss / sum(len(ids) - 1 for ids in text))


@paddle.no_grad()
def collect_states(model: Granite, text: list[list[int]]) -> dict[str, np.ndarray]:
    """The inputs of each MoE block, as `paddle-moe-ops quantize --calibration` wants them."""
    seen: dict[paddle.nn.Layer, list[np.ndarray]] = {layer.moe: [] for layer in model.layers}

    def record(moe: paddle.nn.Layer, inputs: tuple[paddle.Tensor]) -> None:
        seen[moe].append(inputs[0].astype("float16").numpy())

    hooks = [moe.register_forward_pre_hook(record) for moe in seen]
    for ids in tqdm(text, "calibration states", unit="window", leave=False):
        model(ids, {})
    for hook in hooks:
        hook.remove()
    return {f"layers.{number}": np.concatenate(states) for number, states in enumerate(seen.values())}
