"""Makes auto_cast and GradScaler act on the CPU, where they turn themselves off."""

import sys
from types import SimpleNamespace

HALVES = ("float16", "bfloat16")


class _TracerOnGpu:
    _expected_place = SimpleNamespace(
        is_gpu_place=lambda: True, is_xpu_place=lambda: False, is_custom_place=lambda: False
    )

    def __init__(self, tracer):
        vars(self)["tracer"] = tracer

    def __getattr__(self, name):
        return getattr(self.tracer, name)

    def __setattr__(self, name, value):
        setattr(self.tracer, name, value)


def allow_amp(monkeypatch):
    """Paddle's eager operators still cast nothing there."""
    auto_cast, scaler = sys.modules["paddle.amp.auto_cast"], sys.modules["paddle.amp.grad_scaler"]
    tracer = auto_cast._dygraph_tracer
    for module in (auto_cast, scaler):
        monkeypatch.setattr(module, "_dygraph_tracer", lambda: tracer() and _TracerOnGpu(tracer()))
    for dtype in HALVES:
        monkeypatch.setattr(auto_cast, f"_is_gpu_{dtype}_supported", lambda: True)
