"""The cross-entropy of a batch of examples, and its gradient."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from paddle_moe_ops.model.decoder import Decoder
from paddle_moe_ops.model.layerwise import runs
from paddle_moe_ops.model.tuning.examples import Example

_LOGITS_AT_ONCE = 2**24  # a whole batch's would outweigh everything else


def learnt_tokens(examples: Sequence[Example]) -> int:
    return sum(int(example.learnt.sum()) for example in examples)


def mean_loss(
    model: Decoder, examples: Sequence[Example], batch_size: int, backward: bool = False, recomputing: bool = False
) -> float:
    """Over their learnt tokens, however they fall into batches. With `backward`, its gradient is accumulated."""
    by_length = sorted(examples, key=lambda example: len(example.ids))  # for the least padding
    weight = 1 / learnt_tokens(examples)
    with paddle.set_grad_enabled(backward):
        batches = (by_length[run] for run in runs(0, len(by_length), batch_size))
        return sum(_batch_loss(model, batch, weight, backward, recomputing) for batch in batches)


def _batch_loss(model: Decoder, batch: Sequence[Example], weight: float, backward: bool, recomputing: bool) -> float:
    width = max(len(example.ids) for example in batch)
    ids = np.stack([np.pad(example.ids, (0, width - len(example.ids))) for example in batch]).astype(np.int64)
    learnt = np.stack([np.pad(example.learnt, (0, width - len(example.ids))) for example in batch])[:, 1:]
    states = _last_states(model, ids[:, :-1], recomputing)
    states = states.reshape([learnt.size, -1]).index_select(paddle.to_tensor(np.flatnonzero(learnt)))
    targets, total, gradients = ids[:, 1:][learnt], 0.0, []
    for rows in runs(0, len(targets), max(_LOGITS_AT_ONCE // model.vocab_size, 1)):
        part = states.detach()[rows].clone().detach()
        part.stop_gradient = not backward
        loss = functional.cross_entropy(model.head(part), paddle.to_tensor(targets[rows]), reduction="sum") * weight
        total += loss.item()
        if backward:
            loss.backward()
            gradients.append(part.grad)
    if backward:
        states.backward(paddle.concat(gradients))
    return total


def _last_states(model: Decoder, ids: np.ndarray, recomputing: bool) -> paddle.Tensor:
    x = model.embedding(paddle.to_tensor(ids))
    x.stop_gradient = not recomputing  # recompute passes over a layer whose input needs no gradient
    positions = model.layers[0].find_positions(x)
    for layer in model.layers:
        x = recompute(layer, x, positions, preserve_rng_state=False) if recomputing else layer(x, positions)
    return x
