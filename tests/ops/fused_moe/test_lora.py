"""fused_moe with low-rank adapters."""

from operator import attrgetter

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.hooks import DECODE, forced_plan
from tests.support.moe_cases import ACTIVATIONS, EIGHT_BIT, FACTORS, FORMATS, JUMPING, TOLERANCE, Case
from tests.support.tensors import assert_same_bits, relative_error, to_tensor


def test_the_reference_acts_as_merged_weights_do():
    case = Case.random(dtype="float32", biases=True).with_lora(3, 5)
    a1, b1, a2, b2 = (factor.astype(float) for factor in case.lora[:4])
    scale, transposed = case.lora.scale, lambda stack: stack.swapaxes(1, 2)
    merged = case.but(w1=case.w1 + scale * a1 @ b1, w2=case.w2 + scale * a2 @ b2, lora=None)
    assert relative_error(case.expected(), merged.expected()) < 1e-12
    assert relative_error(case.expected(), case.but(lora=None).expected()) > 0.2
    expected = merged.expected_gradients()
    for product, a, b in (("1", a1, b1), ("2", a2, b2)):
        expected["lora.a" + product] = scale * expected["w" + product] @ transposed(b)
        expected["lora.b" + product] = scale * transposed(a) @ expected["w" + product]
    for name, gradient in reference.fused_moe_grad(**case.reference_arguments(), y_grad=case.y_grad).items():
        assert relative_error(gradient, expected[name]) < 1e-12, name


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "ranks"),
    [(1, 128, 64, (16, 16)), (7, 67, 35, (1, 3)), (40, 136, 72, (128, 7)), (300, 64, 200, (33, 256))],
)
def test_any_rank(device, poisoned, dtype, tokens, hidden, intermediate, ranks):
    case = Case.random(tokens, hidden, intermediate, dtype=dtype, biases=tokens > 7).with_lora(*ranks)
    case = case.safe_from_cancelling()
    case.check()
    poisoned(lambda: list(case.check_gradients().values()))


@pytest.mark.parametrize("tokens", [3, 150])
@pytest.mark.parametrize("format", FORMATS)
def test_over_every_format(device, format, tokens):
    case = Case.random(tokens, 128, 128, kind=format).with_lora(8)
    if format in EIGHT_BIT:
        case.smooth_scale = np.random.default_rng(0).uniform(0.5, 2, (5, 128)).astype(np.float32)
    case.check()
    case.safe_from_cancelling().check_gradients()


@pytest.mark.parametrize("tile_rows", [32, 64, 128])
@pytest.mark.parametrize(("kind", "w2_kind"), [("wint4", "plain"), ("plain", "wint4"), ("wint4", "wint2")])
def test_each_product_keeps_its_adapter_in_any_tile(gpu, poisoned, kind, w2_kind, tile_rows):
    """Only some of the kernels can fold one in."""
    case = Case.random(130, 128, 128, kind=kind, w2_kind=w2_kind).with_lora(8).safe_from_cancelling()
    with forced_plan(DECODE, tile_rows):
        case.check()
        poisoned(lambda: list(case.check_gradients().values()))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name not in JUMPING])
def test_each_activation(device, activation):
    Case.random(20, dtype="float32", activation=activation).with_lora(4).check_gradients()


def test_no_gate(device):
    Case.random(20, dtype="float32", gated=False).with_lora(4).check_gradients()


@pytest.mark.parametrize("wanted", [*FACTORS, "x", "topk_weights", "w2"])
def test_one_gradient_alone(device, poisoned, wanted):
    case = Case.random(20, dtype="float32").with_lora(4, 6)
    poisoned(lambda: list(case.check_gradients([wanted]).values()))


def test_an_idle_expert_has_zero_gradients(device, poisoned):
    case = Case.random(20, dtype="float32").with_lora(4)
    case.topk_ids[case.topk_ids == 2] = -1
    for gradient in poisoned(lambda: [case.check_gradients()[name] for name in FACTORS]):
        assert gradient.any() and not gradient[2].any()


def test_no_tokens_give_zero_gradients(device):
    case = Case.random(0, dtype="float32").with_lora(4)
    results = case.solve()
    for name in case.differentiable():
        assert_same_bits(results[name], np.zeros_like(attrgetter(name)(case)))


def test_local_experts_and_a_token_count(device):
    case = Case.random(20, experts=3, dtype="float32").with_lora(4)
    case.topk_ids = np.random.default_rng(0).integers(0, 6, (20, 2), np.int32)
    case.but(expert_mask=np.int32([0, 1, 1, 0, 0, 1]), num_tokens=np.int32([13])).check_gradients()


def test_16_bit_factors_are_widened(device):
    case = Case.random().with_lora(4)
    narrow = case.but(lora=pmo.LoRA(*(factor.astype(case.x.dtype) for factor in case.lora[:4]), 2))
    narrow.check()
    narrow.safe_from_cancelling().check_gradients()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a1": (5, 127, 4)}, ValueError, r"lora.a1 has shape \[5, 127, 4\]"),
        ({"b1": (5, 3, 128)}, ValueError, r"lora.b1 has shape \[5, 3, 128\]"),
        ({"a2": (64, 4)}, ValueError, r"lora.a2 has shape \[64, 4\]"),
        ({"b2": (4, 4, 128)}, ValueError, r"lora.b2 has shape \[4, 4, 128\]"),
        ({"a1": (5, 128, 0), "b1": (5, 0, 128)}, ValueError, "lora.a1 .* must not be empty"),
        ({"a1": (5, 128, 257), "b1": (5, 257, 128)}, ValueError, "lora.a1 .*256"),
        ({"b2": None}, TypeError, "lora.b2 is a NoneType"),
        ({"scale": float("nan")}, ValueError, "lora.scale is nan"),
    ],
)
def test_bad_adapters_are_named(device, changes, error, message):
    arguments = Case.random().with_lora(4).arguments()
    changes = {name: to_tensor(np.zeros(v, np.float32)) if type(v) is tuple else v for name, v in changes.items()}
    with pytest.raises(error, match=message):
        pmo.fused_moe(**arguments | {"lora": arguments["lora"]._replace(**changes)})


def test_quantised_tokens_are_refused(device):
    case = Case.random(kind="w8a8").with_lora(4)
    with pytest.raises(ValueError, match="lora is given, so x must not be quantised already"):
        case.but(x=np.ones((7, 128), np.int8), x_scale=np.ones(7, np.float32)).run()
