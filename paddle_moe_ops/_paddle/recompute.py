"""A layer's Routing under reentrant recompute, which mishandles tensors nested in a function's results.

It drops their gradients, and crashes if one has none. So there the layer returns something that Paddle does not look
into, and that refuses a gradient which could not arrive.
"""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from paddle_moe_ops._paddle.version import PADDLE_2


class HiddenRouting(Sequence[paddle.Tensor]):
    """Reads like the Routing that it holds, but is no tuple."""

    def __init__(self, routing: Any) -> None:
        self._routing = routing

    def _opened(self) -> Any:
        if not paddle.is_grad_enabled():  # still inside the recomputed function, which will run again with gradients
            return self._routing
        return self._routing._replace(logits=_guarded(self._routing.logits), weights=_guarded(self._routing.weights))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask for these before there is a routing
            raise AttributeError(name)
        return getattr(self._opened(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._opened()[index]

    def __len__(self) -> int:
        return len(self._routing)

    def __radd__(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*results, *self)


def prepare_recompute() -> bool:
    """Whether this is the first pass of a reentrant recompute. If so, its second will overlook a Routing too."""
    if paddle.is_grad_enabled() or not paddle.in_dynamic_mode():
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    contexts = [frame.f_locals["ctx"] for frame in frames if frame.f_code.co_varnames[:2] == ("ctx", "run_function")]
    for context in contexts:
        context.run_function = partial(_visible_results, context.run_function)
    return bool(contexts)


def _visible_results(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The second pass must return just the results that Paddle saw in the first."""
    results = function(*arguments, **keywords)
    if not isinstance(results, tuple | list):
        return results
    return tuple(
        # Paddle 2 cannot start a backward pass from two tensors of which one, such as the logits, leads to the other.
        result.clone() if PADDLE_2 and paddle.is_tensor(result) and not result.stop_gradient else result
        for result in results
        if paddle.is_tensor(result) or (type(result) in (tuple, list) and any(map(paddle.is_tensor, result)))
    )


def _guarded(tensor: paddle.Tensor) -> paddle.Tensor:
    if not tensor.stop_gradient:  # the function also returned it as a result of its own
        return tensor
    tensor = tensor.detach()
    tensor.stop_gradient = False
    tensor.register_hook(_refuse)
    return tensor


def _refuse(_: paddle.Tensor) -> None:
    raise RuntimeError(
        "a Routing that left a reentrant recompute has no gradient; pass use_reentrant=False, or have the recomputed "
        "function return the loss or routing.logits as a result of its own"
    )
