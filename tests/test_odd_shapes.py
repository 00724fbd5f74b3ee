"""A few small calls in which every tile is ragged, short enough to run under compute-sanitizer:

FLAGS_use_system_allocator=1 compute-sanitizer --tool memcheck python -m pytest tests/test_odd_shapes.py -k gpu

The flag gives each tensor its own allocation; inside Paddle's pool an overrun would go unseen.
"""

import numpy as np
import pytest

from tests.moe_cases import Case
from tests.test_route import check_route


@pytest.mark.parametrize("tokens", [1, 5, 37, 531])
@pytest.mark.parametrize(
    ("hidden", "intermediate", "dtype", "w1_kind", "w2_kind"),
    [
        (75, 37, "float32", "plain", "plain"),
        (75, 37, "float16", "plain", "plain"),
        (208, 80, "bfloat16", "plain", "plain"),
        (192, 64, "bfloat16", "wint2", "wint2-float-permuted"),
        (64, 192, "float16", "wint2.5", "wint2.75"),
        (64, 37, "float32", "wint2-float", "plain"),
        (64, 37, "bfloat16", "wint2.75", "plain"),
        (75, 64, "bfloat16", "plain", "wint2.5"),
    ],
)
def test_fused_moe(device, tokens, hidden, intermediate, dtype, w1_kind, w2_kind):
    case = Case.random(
        tokens, hidden, intermediate, 3, 3, dtype=dtype, kind=w1_kind, w2_kind=w2_kind, biases=(True, True)
    )
    case.ids.flat[1::4] = np.resize([-1, 3], case.ids.flat[1::4].shape)
    case.check(device)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "num_groups"), [(1, 3, 3, 1), (7, 45, 5, 3), (131, 1001, 31, 7)]
)
def test_route(device, tokens, experts, top_k, num_groups):
    generator = np.random.default_rng(0)
    logits, bias = generator.standard_normal((tokens, experts)), generator.normal(0, 0.1, experts)
    check_route(logits.astype(np.float16), top_k, bias=bias.astype(np.float32), num_groups=num_groups)
