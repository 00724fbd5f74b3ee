"""The small operators' jobs in PyTorch. None waits for the host, and torch.compile takes each as one graph."""

import torch
from torch import Tensor


def dispatch(x: Tensor, scores: Tensor, k: int, capacity: int) -> list[Tensor]:
    tokens, experts = scores.shape
    weights, ids = scores.topk(k)
    queue, pairs = ids.T.flatten(), torch.arange(tokens * k, device=x.device)
    by_expert, order = queue.sort(stable=True)
    starts = torch.searchsorted(by_expert, pairs[: experts + 1])
    kept = pairs.scatter(0, order, pairs) - starts[queue] < capacity
    places = starts[:-1, None] + pairs[:capacity]
    source = torch.where(places < starts[1:, None], order[places.clamp(max=len(pairs) - 1)] % tokens, tokens)
    rows = torch.nn.functional.embedding(source.flatten(), torch.cat([x, x.new_zeros(1, x.shape[1])]))
    return [rows, weights * kept.view(k, tokens).T]


def combine(x: Tensor, weights: Tensor, index: Tensor) -> list[Tensor]:
    return [(torch.nn.functional.embedding(index, x) * weights.to(x.dtype)[..., None]).sum(1)]


def index_fill(x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
    return [x.index_fill(axis, index, 1)]


def dot_interaction(x: Tensor) -> list[Tensor]:
    count = x.shape[1]
    rows, columns = torch.tril_indices(count, count, -1, device=x.device)
    return [torch.cat([x[:, 0], (x @ x.mT).flatten(1).index_select(1, rows * count + columns)], 1)]
