import pytest

import paddle_moe_ops as pmo
from tests.model import small_models


@pytest.fixture(params=small_models.CONFIGS)
def family(request):
    """One for each kind of attention."""
    return request.param


@pytest.fixture
def model(tmp_path):
    return pmo.load(small_models.save(tmp_path / "model"))
