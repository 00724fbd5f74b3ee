import os

# Otherwise to_static's default tracer runs small graphs eagerly, which hides static faults.
os.environ.setdefault("MIN_GRAPH_SIZE", "0")

import hypothesis
import paddle
import pytest

from tests.tensors import HAS_GPU

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _start_on_the_cpu():
    paddle.set_device("cpu")


@pytest.fixture(params=["cpu", "gpu"] if HAS_GPU else ["cpu"])
def device(request, _start_on_the_cpu):
    """Runs a test on each device, as Paddle's current one."""
    paddle.set_device(request.param)
    return request.param


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))])
def gpu(request, _start_on_the_cpu):
    """Like `device`, for a test that only a GPU can run."""
    paddle.set_device(request.param)
    return request.param
