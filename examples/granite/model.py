"""The Granite MoE decoder, for one sequence at a time. All but its MoE blocks is float32."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import functional
from safetensors import safe_open

import paddle_moe_ops as pmo

Cache = dict[int, tuple[paddle.Tensor, paddle.Tensor]]  # each layer's keys and values: [heads, tokens so far, width]


class Weights:
    """Reads the tensors outside the MoE blocks, which a converted checkpoint holds unchanged."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, json.loads((folder / "config.json").read_bytes())
        if self.config.get("model_type") != "granitemoe":
            raise ValueError(f"{folder} holds a {self.config.get('model_type')} model, not a granitemoe one")
        files = [safe_open(path, "numpy") for path in folder.glob("model*.safetensors")]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __call__(self, *names: str) -> paddle.Tensor:
        """Matrices come out as [in, out], side by side."""
        arrays = [self._files[f"{name}.weight"].get_tensor(f"{name}.weight") for name in names]
        return paddle.to_tensor(np.ascontiguousarray(np.concatenate(arrays).T).astype(np.float32))


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


class DecoderLayer(paddle.nn.Layer):
    def __init__(self, weights: Weights, number: int, moe: pmo.nn.MoE) -> None:
        super().__init__()
        self.config, self.number, self.moe = weights.config, number, moe
        prefix = f"model.layers.{number}"
        self.attention_norm = weights(f"{prefix}.input_layernorm")
        self.qkv = weights(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv"))
        self.out = weights(f"{prefix}.self_attn.o_proj")
        self.moe_norm = weights(f"{prefix}.post_attention_layernorm")

    def forward(self, x: paddle.Tensor, turns: list[paddle.Tensor], mask: paddle.Tensor, cache: Cache) -> paddle.Tensor:
        epsilon, residual = self.config["rms_norm_eps"], self.config["residual_multiplier"]
        x = x + residual * self.attend(rms_norm(x, self.attention_norm, epsilon), turns, mask, cache)
        tokens = rms_norm(x, self.moe_norm, epsilon).astype(self.moe.router.weight.dtype)
        return x + residual * self.moe(tokens).astype("float32")

    def attend(self, x: paddle.Tensor, turns: list[paddle.Tensor], mask: paddle.Tensor, cache: Cache) -> paddle.Tensor:
        tokens, heads, shared = x.shape[0], self.config["num_attention_heads"], self.config["num_key_value_heads"]
        qkv = (x @ self.qkv).reshape([tokens, heads + 2 * shared, -1]).transpose([1, 0, 2])
        qk, v = qkv.split([heads + shared, shared])
        cosines, signed_sines = turns
        q, k = (qk * cosines + paddle.concat(qk.split(2, -1)[::-1], -1) * signed_sines).split([heads, shared])
        if self.number in cache:
            k, v = (paddle.concat(pair, 1) for pair in zip(cache[self.number], (k, v), strict=True))
        cache[self.number] = k, v
        # The query heads that share a key head are stacked as its rows.
        q = q.reshape([shared, -1, q.shape[-1]]) * self.config["attention_multiplier"]
        scores = functional.softmax(paddle.matmul(q, k, transpose_y=True) + mask)
        return (scores @ v).reshape([heads, tokens, -1]).transpose([1, 0, 2]).reshape([tokens, -1]) @ self.out


class Granite(paddle.nn.Layer):
    def __init__(self, folder: Path, dtype: str | None = None) -> None:
        """`dtype` is that of the MoE blocks; the checkpoint's own by default."""
        super().__init__()
        blocks = [pmo.nn.MoE.from_pretrained(folder, 0, dtype=dtype)]  # first, since it explains a faulty checkpoint
        weights = Weights(folder)
        self.config = config = weights.config
        blocks += [pmo.nn.MoE.from_pretrained(folder, n, dtype=dtype) for n in range(1, config["num_hidden_layers"])]
        self.layers = paddle.nn.LayerList(DecoderLayer(weights, number, moe) for number, moe in enumerate(blocks))
        self.embedding, self.norm = weights("model.embed_tokens"), weights("model.norm")
        self.head = self.embedding if config["tie_word_embeddings"] else weights("lm_head")

    def forward(self, ids: list[int], cache: Cache) -> paddle.Tensor:
        """The last hidden states of the tokens that follow those in `cache`, which gains them."""
        config, start = self.config, cache[0][0].shape[1] if cache else 0
        positions, width = np.arange(start, start + len(ids)), config["hidden_size"] // config["num_attention_heads"]
        theta = config.get("rope_parameters", config)["rope_theta"]
        angles = np.outer(positions, theta ** -(np.arange(0, width, 2) / width))
        tables = np.hstack([np.cos(angles)] * 2), np.hstack([-np.sin(angles), np.sin(angles)])
        turns = [paddle.to_tensor(table.astype(np.float32)) for table in tables]
        future = np.where(np.arange(start + len(ids)) > positions[:, None], -np.inf, 0).astype(np.float32)
        mask = paddle.to_tensor(np.tile(future, (config["num_attention_heads"] // config["num_key_value_heads"], 1)))

        x = paddle.index_select(self.embedding, paddle.to_tensor(ids), 1).T * config["embedding_multiplier"]
        for layer in self.layers:
            x = layer(x, turns, mask, cache)
        return rms_norm(x, self.norm, config["rms_norm_eps"])

    def logits(self, states: paddle.Tensor) -> paddle.Tensor:
        return (states / self.config["logits_scaling"]) @ self.head
