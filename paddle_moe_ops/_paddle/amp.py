"""paddle.amp.auto_cast, which Paddle does not apply to custom ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.core import AmpLevel

from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops._paddle.version import PADDLE_2


def _settings() -> Any:
    """What holds auto_cast's `_amp_level` and `_amp_dtype`. None while Paddle 2 traces: it casts a graph later."""
    return framework._dygraph_tracer() if PADDLE_2 else core._get_amp_attrs()


def _black_list() -> set[str]:
    _, names = framework._dygraph_tracer()._get_amp_op_list() if PADDLE_2 else core._get_amp_op_list()
    return names


def auto_casting() -> bool:
    settings = _settings()
    # The dtype is float32 only outside auto_cast, and is several times quicker to ask for than the level.
    return not (settings is None or settings._amp_dtype == "float32" or settings._amp_level == AmpLevel.O0)


def auto_cast(operator: str, *tensors: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
    """Cast the float tensors as auto_cast would for matmul, or to float32 if its black list names the operator."""
    if not auto_casting():
        return tensors
    dtype = "float32" if operator in _black_list() else _settings()._amp_dtype
    others = [name for name in FLOATS if name != dtype]
    return tuple(t.astype(dtype) if t is not None and dtype_name(t) in others else t for t in tensors)


@contextmanager
def no_auto_cast() -> Iterator[None]:
    """Like auto_cast(enable=False), which is slow and overwrites the dtype that GradScaler reads."""
    settings = _settings()
    if settings is None:
        yield
        return
    level, settings._amp_level = settings._amp_level, AmpLevel.O0
    try:
        yield
    finally:
        settings._amp_level = level
