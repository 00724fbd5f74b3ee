"""Granite 3.1 1B-A400M in NumPy, as far as the input of one layer's experts."""

import json
from pathlib import Path

import numpy as np

from paddle_moe_ops import reference
from paddle_moe_ops.reference.route import score

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The river rises in the hills to the north and reaches the sea after 340 kilometres. Barges once carried grain "
    "and timber along it, but the railway, opened in 1871, took most of that trade. Today the old towpath is a cycle "
    "route.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Quelle est la capitale du Japon ? C'est Tokyo."
)


class Granite:
    def __init__(self):
        from huggingface_hub import snapshot_download
        from safetensors import safe_open

        folder = Path(snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "*.safetensors"]))
        self.config = json.loads((folder / "config.json").read_text())
        self.vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        self.file = safe_open(folder / "model.safetensors", "numpy")

    def weight(self, layer, name):
        """In Paddle's layout, with the input axis before the output axis."""
        array = self.file.get_tensor(f"model.layers.{layer}.{name}.weight")
        return array.swapaxes(-1, -2) if array.ndim > 1 else array

    def experts(self, layer):
        """The router's weight, w1 and w2, in bfloat16."""
        names = ("router.layer", "input_linear", "output_linear")
        return [self.weight(layer, f"block_sparse_moe.{name}") for name in names]

    def expert_inputs(self, last_layer):
        stream = self.file.get_tensor("model.embed_tokens.weight")[self._token_ids()].astype(np.float64)
        stream *= self.config["embedding_multiplier"]
        for layer in range(last_layer + 1):
            attended = self._attend(layer, self._normalize(stream, layer, "input_layernorm"))
            stream += self.config["residual_multiplier"] * attended
            x = self._normalize(stream, layer, "post_attention_layernorm")
            if layer < last_layer:
                router, w1, w2 = self.experts(layer)
                routing = reference.route(x @ router.astype(np.float64), self.config["num_experts_per_tok"])
                stream += self.config["residual_multiplier"] * reference.fused_moe(x, w1, w2, *routing)
        return x

    def _token_ids(self):
        """By longest match, which is close to what the tokenizer does with ASCII."""
        text, ids = TEXT.replace(" ", "\u0120").replace("\n", "\u010a"), []
        while text:
            piece = next(text[:size] for size in range(20, 0, -1) if text[:size] in self.vocabulary)
            ids.append(self.vocabulary[piece])
            text = text[len(piece) :]
        return ids

    def _normalize(self, x, layer, name):
        size = np.sqrt(np.mean(x * x, -1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.weight(layer, name).astype(np.float64)

    def _attend(self, layer, x):
        tokens, heads = len(x), self.config["num_attention_heads"]
        width = x.shape[1] // heads
        q, k, v, out = (self.weight(layer, f"self_attn.{name}_proj").astype(np.float64) for name in "qkvo")
        q, k, v = ((x @ weight).reshape(tokens, -1, width).swapaxes(0, 1) for weight in (q, k, v))
        k, v = (array.repeat(heads // len(array), 0) for array in (k, v))
        turns = np.exp(1j * np.outer(range(tokens), self.config["rope_theta"] ** (-np.arange(0, width, 2) / width)))
        q, k = ((array[..., : width // 2] + 1j * array[..., width // 2 :]) * turns for array in (q, k))
        scores = (q @ k.conj().swapaxes(1, 2)).real * self.config["attention_multiplier"]
        scores = score(np.where(np.tri(tokens, dtype=bool), scores, -np.inf), "softmax")
        return (scores @ v).swapaxes(0, 1).reshape(tokens, -1) @ out
