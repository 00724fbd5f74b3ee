"""The small operators' jobs in Paddle's own operators."""

import paddle
from paddle import Tensor


def dispatch(x: Tensor, scores: Tensor, k: int, capacity: int) -> list[Tensor]:
    tokens, experts = scores.shape
    weights, ids = paddle.topk(scores, k)
    queue, pairs = ids.detach().T.flatten(), paddle.arange(tokens * k)
    order = paddle.argsort(queue * len(pairs) + pairs)
    starts = paddle.searchsorted(paddle.gather(queue, order), paddle.arange(experts + 1))
    kept = paddle.scatter(pairs, order, pairs) - paddle.gather(starts, queue) < capacity
    places = starts[:-1].unsqueeze(1) + paddle.arange(capacity)
    source = paddle.gather(order, places.clip(max=len(pairs) - 1).flatten()).reshape(places.shape) % tokens
    source = paddle.where(places < starts[1:].unsqueeze(1), source, paddle.full_like(source, tokens)).flatten()
    rows = paddle.nn.functional.embedding(source, paddle.concat([x, paddle.zeros([1, x.shape[1]])]))
    return [rows, weights * kept.astype("float32").reshape([k, tokens]).T]


def combine(x: Tensor, weights: Tensor, index: Tensor) -> list[Tensor]:
    return [(weights.unsqueeze(1) @ paddle.nn.functional.embedding(index, x)).squeeze(1)]


def index_fill(x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
    return [paddle.index_fill(x, index, axis, 1.0)]


def dot_interaction(x: Tensor) -> list[Tensor]:
    count = x.shape[1]
    rows, columns = paddle.tril_indices(count, count, -1)
    products = paddle.matmul(x, x, transpose_y=True).flatten(1)
    return [paddle.concat([x[:, 0], products.index_select(rows * count + columns, axis=1)], axis=1)]
