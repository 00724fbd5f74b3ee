"""Carries adapters between their files and the parts of a model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.adapters.names import ROUTER, STACKS
from paddle_moe_ops.checkpoint.adapters.peft_writer import write_peft
from paddle_moe_ops.checkpoint.adapters.stored import BlockUpdates, StoredAdapter
from paddle_moe_ops.checkpoint.adapters.update import Update
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.model import lora
from paddle_moe_ops.model.parts import Head
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.lora import Adapters
from paddle_moe_ops.ops.fused_moe import LoRA


def adapt_dense_layers(layer: paddle.nn.Layer, adapter: StoredAdapter, prefix: str = "") -> None:
    for dense in lora.dense_layers(layer):
        found = {name: adapter.take(prefix + name, dense.inputs, width) for name, width in dense.parts.items()}
        if updates := {name: lora.LowRank(*update) for name, update in found.items() if update}:
            dense.lora = lora.DenseAdapters(dense, updates)


def adapt_block(block: Any, updates: BlockUpdates) -> None:
    if updates.routed:
        block.set_lora(_factors(*updates.routed))
    if updates.router:
        lora.adapt_router(block.router, lora.LowRank(*updates.router))
    if updates.shared or updates.shared_gate:
        factors = _factors(*updates.shared) if updates.shared else None
        gate = lora.LowRank(*updates.shared_gate) if updates.shared_gate else None
        lora.adapt_shared(block.shared, Adapters(factors[:4], factors.scale) if factors else None, gate)


def require_same_head(head: Head, adapter: StoredAdapter) -> None:
    if adapter.head is None:
        return
    ours, theirs = host.as_array(head.output.weight), adapter.head.array()
    # Either may have been rounded to the other's dtype.
    if not (np.array_equal(ours.astype(theirs.dtype), theirs) or np.array_equal(ours, theirs.astype(ours.dtype))):
        raise adapter.head.fault("differs from the model's own head, and replacing a whole matrix is not supported")


def save_adapter(model: Any, folder: Path) -> None:
    updates = dict(_dense_updates(model.head))
    for number, layer in enumerate(model.layers):
        own = _block_updates(layer.mlp, FAMILIES[model.origin.model_type].shared) if isinstance(layer.mlp, MoE) else ()
        updates |= {f"layers.{number}.{name}": update for name, update in (*_dense_updates(layer), *own)}
    if not updates:
        raise ValueError("the model has no adapters to save; call add_lora first")
    write_peft(folder, updates, model.origin.model_type, model.origin.name)


def _factors(first: Update, second: Update) -> LoRA:
    """The op has one scale for both products."""
    scale = first.scale or 1.0
    b1, b2 = (update.b.astype(np.float32) * (update.scale / scale) for update in (first, second))
    return LoRA(*map(lora.as_float32, (first.a, b1, second.a, b2)), scale)  # type: ignore[call-arg]


def _dense_updates(layer: paddle.nn.Layer) -> Iterator[tuple[str, Update]]:
    for dense in lora.dense_layers(layer):
        if dense.lora is not None:
            yield from ((name, _update(each)) for name, each in dense.lora.by_name().items())


def _block_updates(block: Any, shared_name: str) -> Iterator[tuple[str, Update]]:
    if block.lora is not None:
        yield from zip(STACKS, _products(block.lora), strict=True)
    if (router := getattr(block.router, "lora", None)) is not None:
        yield ROUTER, _update(router)
    if (gate := getattr(block.shared, "gate_lora", None)) is not None:
        yield f"mlp.{shared_name}_gate", _update(gate)
    if (products := getattr(block.shared, "lora", None)) is not None:
        first, second = _products(products)
        halves = np.split(first.b[0], 2, -1)
        for name, a, b in zip(
            ("gate", "up", "down"), (first.a, first.a, second.a), (*halves, second.b[0]), strict=True
        ):
            yield f"mlp.{shared_name}.{name}_proj", Update(a[0], b, first.scale)


def _products(adapters: Adapters) -> tuple[Update, Update]:
    a1, b1, a2, b2 = map(host.as_array, adapters.factors()[:4])
    return Update(a1, b1, adapters.scale), Update(a2, b2, adapters.scale)


def _update(layer: lora.LowRank) -> Update:
    return Update(host.as_array(layer.a), host.as_array(layer.b), layer.scale)
