"""The router's auxiliary losses. They are a few of Paddle's own operators, in float32, and never wait for the host."""

import paddle

from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.calls import too_empty
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name, widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import choice, constant, require_tensors
from paddle_moe_ops.ops.route import SCORINGS


@traced_whole
def load_balancing_loss(
    logits: paddle.Tensor,
    topk_ids: paddle.Tensor,
    *,
    scoring: str = "softmax",
    token_mask: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """E * sum over e of f[e] * p[e], which is 1 when the experts are used evenly, and 0 with no tokens.

    f is each expert's share of the pairs. p is its mean score, after each token's scores are scaled to sum to 1.

    Args:
        logits: [..., E] in float32, float16 or bfloat16.
        topk_ids: [..., k] in int32 or int64. An id outside [0, E) is not counted.
        scoring: as in `route`.
        token_mask: [...]; tokens where it is zero or False are left out, whatever their logits.

    Returns:
        A float32 scalar.
    """
    check_logits(logits, token_mask)
    require_tensors(topk_ids=topk_ids)
    choice("scoring", scoring, SCORINGS)
    if dtype_name(topk_ids) not in ("int32", "int64"):
        raise ValueError(f"topk_ids is {dtype_name(topk_ids)} but must be int32 or int64")
    if not topk_ids.shape or not _same_axes(topk_ids.shape[:-1], logits.shape[:-1]):
        raise ValueError(
            f"topk_ids has shape {list(topk_ids.shape)} but must have the leading axes of logits, "
            f"which has shape {list(logits.shape)}"
        )
    experts = logits.shape[-1]
    with no_auto_cast():
        if too_empty(logits):
            return paddle.zeros([], "float32")
        rows, kept = _kept_rows(logits, token_mask)
        if scoring == "softmax":
            scores = paddle.nn.functional.softmax(rows)
        else:
            scores = paddle.nn.functional.sigmoid(rows) if scoring == "sigmoid" else rows
            scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        counts = count_pairs(topk_ids, experts, token_mask).astype("float32")
        return experts * (counts / counts.sum().clip(1) * _mean(scores, kept)).sum()


@traced_whole
def router_z_loss(logits: paddle.Tensor, *, token_mask: paddle.Tensor | None = None) -> paddle.Tensor:
    """The mean over tokens of logsumexp(logits) squared, as a float32 scalar. See `load_balancing_loss`."""
    check_logits(logits, token_mask)
    with no_auto_cast():
        if too_empty(logits):
            return paddle.zeros([], "float32")
        rows, kept = _kept_rows(logits, token_mask)
        return _mean(paddle.logsumexp(rows, -1, keepdim=True).square(), kept).sum()


@traced_whole
def count_pairs(topk_ids: paddle.Tensor, experts: int, token_mask: paddle.Tensor | None = None) -> paddle.Tensor:
    """How often each expert was chosen, as int32 [experts]. bincount would wait for the device."""
    if too_empty(topk_ids):
        return paddle.zeros([experts], "int32")
    topk_ids = constant(topk_ids)
    if token_mask is not None:
        topk_ids = paddle.where(_marked(token_mask), topk_ids, paddle.full_like(topk_ids, -1))
    # The first and last bins take the ids that mean "no expert". One such is added, as scatter_nd_add needs an index.
    bins = topk_ids.clip(-1, experts).reshape([-1, 1]) + 1
    bins = paddle.concat([bins, paddle.zeros([1, 1], bins.dtype)])
    ones = paddle.ones_like(bins, "int32").reshape([-1])
    return paddle.scatter_nd_add(paddle.zeros([experts + 2], "int32"), bins, ones)[1:-1]


@traced_whole
def check_logits(logits: paddle.Tensor, token_mask: paddle.Tensor | None) -> None:
    require_tensors(logits=logits)
    if dtype_name(logits) not in FLOATS:
        raise ValueError(f"logits is {dtype_name(logits)} but must be float32, float16 or bfloat16")
    if not logits.shape or logits.shape[-1] < 1:
        raise ValueError(f"logits has shape {list(logits.shape)} but must have shape [..., experts]")
    if token_mask is not None:
        check_token_mask(token_mask, logits)


def check_token_mask(token_mask: paddle.Tensor, rows: paddle.Tensor) -> None:
    require_tensors(token_mask=token_mask)
    if not _same_axes(token_mask.shape, rows.shape[:-1]):
        raise ValueError(
            f"token_mask has shape {list(token_mask.shape)} but must have shape {list(rows.shape)[:-1]}, "
            "one value for each token"
        )


def _same_axes(first: list[int], second: list[int]) -> bool:
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))


def _marked(token_mask: paddle.Tensor) -> paddle.Tensor:
    return constant(token_mask).astype("bool").unsqueeze(-1)


def _kept_rows(logits: paddle.Tensor, token_mask: paddle.Tensor | None) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The logits as float32 [T, E], with harmless values in masked rows, and the mask as float32 [T, 1]."""
    rows = widened(logits).reshape([-1, logits.shape[-1]])
    if token_mask is None:
        return rows, paddle.ones_like(rows[:, :1])
    marked = _marked(token_mask).reshape([-1, 1])
    return paddle.where(marked, rows, paddle.ones_like(rows)), marked.astype("float32")


def _mean(values: paddle.Tensor, kept: paddle.Tensor) -> paddle.Tensor:
    return (values * kept).sum(0) / kept.sum().clip(1)
