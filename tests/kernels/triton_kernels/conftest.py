import os
from contextlib import ExitStack

import pytest

# Triton reads this when it is imported and when each kernel is defined. No other test imports it in this process.
os.environ["TRITON_INTERPRET"] = "1"

from tests.kernels.triton_kernels import host_library
from tests.kernels.triton_kernels.driver import Driver
from tests.support import hooks


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return host_library.build(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="session")
def driver(library):
    return Driver(library, library.with_name("usual.so"))


@pytest.fixture(autouse=True)
def _nan_in_new_memory():
    hooks.poison(0xFF)
    yield
    hooks.poison(None)


@pytest.fixture
def interpreted(driver):
    """Call it with an architecture, and fused_moe runs that GPU's launches on CPU tensors."""
    with ExitStack() as stack:
        yield lambda *gpu: stack.enter_context(driver.in_place_of_the_cpu(*gpu))
