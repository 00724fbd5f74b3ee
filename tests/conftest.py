import os

# Otherwise to_static's default tracer runs small graphs eagerly, which hides static faults.
os.environ.setdefault("MIN_GRAPH_SIZE", "0")

import hypothesis
import paddle
import pytest

from tests.support import hooks
from tests.support.tensors import HAS_GPU, assert_same_bits

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:120", help="FIRST:END, the seeds of the random cases; default: %(default)s")
    parser.addoption("--no-poison", action="store_true", help="leave new memory unwritten, as initcheck needs")


def pytest_generate_tests(metafunc):
    if "case_seed" in metafunc.fixturenames:
        metafunc.parametrize("case_seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))


@pytest.fixture
def poisoned(request):
    """Calls a function that returns arrays, once for each poison in new outputs and scratch. No bit may differ."""

    def run(function):
        if request.config.getoption("no_poison"):
            return function()
        hooks.poison(0xFF)  # NaN, or the harmless index -1
        first = function()
        hooks.poison(0x7F)  # a huge number or index
        for again, earlier in zip(function(), first, strict=True):
            assert_same_bits(again, earlier)
        return first

    yield run
    hooks.poison(None)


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
