"""A whole model in a checkpoint. Its parts can be loaded one at a time, in the memory of each."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.adapters.names import HEAD
from paddle_moe_ops.checkpoint.adapters.stored import StoredAdapter
from paddle_moe_ops.checkpoint.load import load_layer
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.formats import K_ORDERS
from paddle_moe_ops.model import adapter_files, assembly
from paddle_moe_ops.model.architectures import LINEAR
from paddle_moe_ops.model.decoder import Decoder, Origin
from paddle_moe_ops.model.description import Description, read_end_tokens
from paddle_moe_ops.model.layer import DecoderLayer
from paddle_moe_ops.model.lora import train_only_adapters
from paddle_moe_ops.model.memory import require_memory
from paddle_moe_ops.model.parts import Dense, Embedding, Head
from paddle_moe_ops.model.positions import Positions
from paddle_moe_ops.model.weights import Weights
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.ops.arguments import choice, float_name, integer

# Text's next token needs neither the layers that predict further ones nor a vision tower.
_OTHER_MODELS = ("mtp.", "model.mtp_", "ernie.mtp_", "model.visual.", "vision_tower.", "mm_projector.")


class StoredModel:
    """Making one checks the config, and reads no tensor but an adapter's.

    Parts go to the current device, in evaluation mode and with their adapters.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: Any = None,
        k_order: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        self._dtype = None if dtype is None else float_name("dtype", dtype)
        self._k_order = None if k_order is None else K_ORDERS[choice("k_order", k_order, K_ORDERS)]
        self.checkpoint, self._model = checkpoint, Description(checkpoint)
        self.num_layers, self.hidden_size = checkpoint.num_layers, self._model.hidden_size
        self.vocab_size, self.context_length = self._model.vocab_size, self._model.context_length
        heads = self._model.kv_heads, self._model.head_dim
        self._adapter = None if adapter is None else StoredAdapter(adapter, checkpoint, *heads)

    def load(self) -> Decoder:
        checkpoint = self.checkpoint
        require_memory(checkpoint.source.folder, self._fewest_bytes())  # before the download
        end_tokens = read_end_tokens(checkpoint)
        require_memory(checkpoint.source.folder, self.check())
        return self.assemble(lambda number: None, end_tokens)

    def assemble(self, block: Callable[[int], MoE | None], end_tokens: tuple[int, ...] = ()) -> Decoder:
        """`load` without its checks. `block` gives what stands for a layer's MoE block, or None for the stored one."""
        embedding = self.load_embedding()  # the largest tensors first, while there is room to convert them
        head, moe_layers = self.load_head(embedding), self.checkpoint.moe_layers
        with tqdm(range(self.num_layers), "loading", unit="layer", leave=False, delay=3) as numbers:
            layers = [self.load_layer(number, block(number) if number in moe_layers else None) for number in numbers]
        origin = Origin(self.checkpoint.source.name, self.checkpoint.model_type)
        model = _evaluating(Decoder(embedding, layers, head, self.context_length, end_tokens, origin))
        if self._adapter:
            train_only_adapters(model)
        return model

    def check(self) -> int:
        """Check every tensor's name, type and shape, and return the bytes that the whole model takes once loaded."""
        outer = self._weights(None, survey=True)
        self._read_head(outer, self._read_embedding(outer))
        outer.refuse_unused(f"{self.checkpoint.root}layers.", *_OTHER_MODELS)
        nbytes = outer.nbytes
        for number in range(self.num_layers):
            weights = self._weights(number, survey=True)
            self._read_layer(weights, number, paddle.nn.Identity())
            nbytes += weights.nbytes
        if self._adapter:
            for number in self.checkpoint.moe_layers:
                self._adapter.block(number)
            self._adapter.refuse_unused()
            nbytes += self._adapter.nbytes
        return nbytes + sum(
            self._block(number).loaded_bytes(self._block_dtype) for number in self.checkpoint.moe_layers
        )

    def routed_bytes(self) -> int:
        """The part of `check`'s bytes that is routed experts."""
        return sum(self._block(number).routed.loaded_bytes(self._block_dtype) for number in self.checkpoint.moe_layers)

    def load_embedding(self) -> Embedding:
        return _evaluating(self._read_embedding(self._weights(None)))

    def load_layer(self, number: int, block: paddle.nn.Layer | None = None) -> DecoderLayer:
        """`block`, if given, stands for the layer's MoE block, which is then not read."""
        number = integer("layer", number, 0, self.num_layers - 1)
        if block is None and number in self.checkpoint.moe_layers:
            block = load_layer(MoE, self._block(number), self._block_dtype, self._k_order)
            if self._adapter:
                adapter_files.adapt_block(block, self._adapter.block(number))
        return _evaluating(self._read_layer(self._weights(number), number, block))

    def load_head(self, embedding: Embedding | None = None) -> Head:
        """Where the model ties the two, the head shares the matrix of `embedding`, or reads it if there is none."""
        head = self._read_head(self._weights(None), embedding)
        if self._adapter:
            adapter_files.require_same_head(head, self._adapter)
        return _evaluating(head)

    @cached_property
    def _block_dtype(self) -> str:
        return self._dtype or self._block(self.checkpoint.moe_layers[0]).dtype

    def _block(self, number: int) -> StoredLayer:
        return StoredLayer(self.checkpoint, number, keep_quantized=True)

    def _weights(self, layer: int | None, survey: bool = False) -> Weights:
        prefix = "" if layer is None else f"{self.checkpoint.root}layers.{layer}."
        return Weights(self.checkpoint, prefix, self._dtype, self._block_dtype, survey)

    def _read_embedding(self, weights: Weights) -> Embedding:
        table = weights.matrix({f"{self.checkpoint.root}embed_tokens": self.vocab_size}, self.hidden_size, True)
        return Embedding(host.moved(table, paddle.get_device()), self._model.embedding_multiplier)

    def _read_head(self, weights: Weights, embedding: Embedding | None) -> Head:
        model, root = self._model, self.checkpoint.root
        name = "language_model.lm_head" if root == "language_model.model." else "lm_head"
        if model.tied and not weights.has_layer(name):
            table = (embedding or self._read_embedding(weights)).weight
        else:  # a tied head that is stored all the same has the embedding's layout
            table = weights.matrix({name: self.vocab_size}, self.hidden_size, weights.out_first or model.tied)
        norm = assembly.read_norm(weights, model, f"{root}norm", self.hidden_size)
        output = Dense(host.moved(table, paddle.get_device()), self.hidden_size, {HEAD: self.vocab_size})
        return self._adapted(Head(norm, output, model.logits_scaling), "")

    def _read_layer(self, weights: Weights, number: int, block: paddle.nn.Layer | None) -> DecoderLayer:
        model, layer_type = self._model, self._model.layer_types[number]
        attention: paddle.nn.Layer
        if model.delta and layer_type == LINEAR:
            attention = assembly.read_gated_delta(weights, model, model.delta)
        elif model.latent:
            attention = assembly.read_latent_attention(weights, model, model.latent)
        else:
            attention = assembly.read_attention(weights, model, layer_type)
        first, second = (
            assembly.read_norm(weights, model, f"{name}_layernorm", self.hidden_size)
            for name in ("input", "post_attention")
        )
        if number in self.checkpoint.moe_layers:
            mlp, dtype = block, self._block_dtype
            weights.refuse_unused(f"{NAMINGS[self.checkpoint.naming].block}.")
        else:
            mlp, dtype = assembly.read_dense_mlp(weights, model), "float32"
            weights.refuse_unused()
        find_positions = partial(Positions, rotary=model.rotary, group=model.heads // model.kv_heads)
        layer = DecoderLayer(attention, mlp, (first, second), dtype, model.residual_multiplier, find_positions)
        return self._adapted(layer, f"layers.{number}.")

    def _adapted(self, part: Any, prefix: str) -> Any:
        if self._adapter:
            adapter_files.adapt_dense_layers(part, self._adapter, prefix)
        return part

    def _fewest_bytes(self) -> int:
        """What the config alone shows that the experts take."""
        checkpoint = self.checkpoint
        bits = 2 if checkpoint.quantization.formats else 4 if checkpoint.quantization.source else 16
        return checkpoint.weights_per_layer * len(checkpoint.moe_layers) * bits // 8


def _evaluating(layer: Any) -> Any:
    layer.eval()
    return layer
