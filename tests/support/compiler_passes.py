"""Makes to_static take the path that it takes by default on a GPU under Paddle 3, as far as CINN itself."""

from contextlib import nullcontext

import paddle
import pytest

from paddle_moe_ops._paddle.version import PADDLE_2


def infer_symbolic_shapes(program):
    pir = paddle.base.libpaddle.pir
    passes = pir.PassManager()
    pir.infer_symbolic_shape_pass(passes, program)
    passes.run(program)


def as_with_cinn(monkeypatch):
    """Returns a list that gains each program that would be handed to CINN."""
    if PADDLE_2:
        pytest.skip("Paddle 2 has none of these passes")
    programs = []

    def instead_of_cinn(program):
        infer_symbolic_shapes(program)
        programs.append(program)

    def flag_guard(name, value, original=paddle.base.framework.flag_guard):
        return nullcontext() if name == "FLAGS_use_cinn" else original(name, value)  # a CPU build lacks that flag

    monkeypatch.setattr(paddle.base.framework, "flag_guard", flag_guard)
    monkeypatch.setenv("FLAGS_enable_auto_recompute", "1")
    monkeypatch.setattr("paddle.jit.dy2static.utils.cinn_is_available", lambda: True)
    monkeypatch.setattr(paddle.base.libpaddle.pir, "apply_cinn_pass", instead_of_cinn)
    for name in ("reduce_as_sum_pass", "bind_symbolic_constraints"):  # which only a build with CINN has
        monkeypatch.setattr(paddle.base.libpaddle.pir, name, lambda *_: None, raising=False)
    return programs
