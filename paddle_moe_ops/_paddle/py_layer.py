"""Paddle frees a PyLayer's context in `backward()`, even with retain_graph, and crashes if a second pass reaches it."""

import weakref
from typing import Any

import paddle


class _Witness:
    """Lives as long as the context that holds it."""


def apply_guarded(layer: type[paddle.autograd.PyLayer], name: str, *arguments: Any) -> Any:
    """`layer.apply`, with an error for that pass. `forward` must keep its extra first argument in its context."""
    witness = _Witness()
    alive = weakref.ref(witness)

    def check(_: paddle.Tensor) -> None:
        if alive() is None:
            raise RuntimeError(f"backward() has already passed through {name}; for several passes, use paddle.grad")

    results = layer.apply(witness, *arguments)
    for result in results if isinstance(results, tuple | list) else [results]:
        result.register_hook(check)
    return results
