"""All-to-all for gloo, which has none.

Paddle tags each gloo call with the number of calls that its rank has made in the group, and a send meets only a recv
with the same tag. So every rank must make the same number of calls, in step, even when it has nothing to say.
"""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import host


def all_to_all(rows: paddle.Tensor, sent: list[int], received: list[int], group: Any) -> paddle.Tensor:
    values = host.as_array(rows)
    row_bytes = values.itemsize * int(np.prod(values.shape[1:]))
    runs = np.split(values.reshape(-1).view(np.uint8), np.cumsum(sent[:-1]) * row_bytes)
    sizes = [count * row_bytes for count in received]
    arrived = (_by_scatter if group.nranks % 2 else _in_pairs)(runs, sizes, group)
    return host.as_tensor(np.concatenate(arrived).view(values.dtype).reshape(-1, *values.shape[1:]), rows.place)


def _in_pairs(runs: list[np.ndarray], sizes: list[int], group: Any) -> list[np.ndarray]:
    """A round-robin tournament, in which every rank has a partner in every round."""
    arrived, rank, last = list(runs), group.rank, group.nranks - 1
    for turn in range(last):
        partner = turn if rank == last else last if rank == turn else (2 * turn - rank) % last
        outgoing, incoming = _message(len(runs[partner]), runs[partner]), _message(sizes[partner])
        steps = [(dist.send, outgoing), (dist.recv, incoming)]
        for step, message in steps if rank < partner else steps[::-1]:
            step(message, group.ranks[partner], group)
        arrived[partner] = host.as_array(incoming)[: sizes[partner]]
    return arrived


def _by_scatter(runs: list[np.ndarray], sizes: list[int], group: Any) -> list[np.ndarray]:
    """For an odd number of ranks, which cannot all be paired at once. A scatter's parts must be equally long."""
    longest = host.as_tensor(np.array([max(map(len, runs))], np.int64), paddle.CPUPlace())
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    length, arrived = int(host.as_array(longest)[0]), []
    for source, size in enumerate(sizes):
        incoming = _message(length)
        parts = [_message(length, run) for run in runs] if source == group.rank else None
        dist.scatter(incoming, parts, group.ranks[source], group)
        arrived.append(host.as_array(incoming)[:size])
    return arrived


def _message(size: int, content: np.ndarray | None = None) -> paddle.Tensor:
    """Never empty, which Paddle 2 would refuse."""
    tensor, data = host.zeros([max(size, 1)], np.dtype(np.uint8))
    if content is not None:
        data[: len(content)] = content
    return tensor
