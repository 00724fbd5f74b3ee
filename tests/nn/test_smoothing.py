"""A layer's smooth_scale: what it gains, and how it travels with the layer."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.nn import quantizing
from paddle_moe_ops.quant.calibration import smoothing
from tests.nn.test_layer import CASTS, assert_same_state
from tests.paddle.test_export import FULL_GRAPH
from tests.support.layer_cases import HIDDEN, Parent, arrays, check, expected, gradients, tokens
from tests.support.moe_cases import EIGHT_BIT
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor


def with_outlier_channels():
    """The same function as Parent's, with a few activations of each expert 60 times as large."""
    parent, factors = Parent(), np.ones((6, 64), np.float32)
    np.put_along_axis(factors, np.random.default_rng(0).integers(0, 64, (6, 3)), 60, axis=1)
    w1, w2 = to_numpy(parent.moe.w1).copy(), to_numpy(parent.moe.w2) / factors[..., None]
    w1[..., 64:] *= factors[:, None]
    parent.moe.set_expert_weights(to_tensor(w1), to_tensor(w2))
    return parent


def smoothed(format="w8a8", **options):
    return Parent(format=format, calibrated=True, **options)


def test_smoothing_helps_with_outlier_channels(device, monkeypatch):
    x, seen = tokens(300), tokens(1000)
    exact = expected(with_outlier_channels().moe, x)

    def error(calibration):
        parent = with_outlier_channels()
        parent.moe.quantize("w8a8", calibration)
        return relative_error(check(parent, x), exact)

    plain, calibrated = error(None), error(seen)
    monkeypatch.setattr(quantizing, "smoothing", lambda activations, *_: np.ones(activations.shape[1], np.float32))
    assert calibrated < 0.03 < 0.1 < min(plain, error(seen))


@pytest.mark.parametrize("format", EIGHT_BIT)
@pytest.mark.parametrize("seen", [tokens(1), tokens(1000), np.zeros((5, HIDDEN))], ids=len)
@pytest.mark.parametrize("options", [{}, {"activation": "relu", "gated": False}], ids=["silu", "relu"])
def test_smoothing_does_little_harm_without_outliers(format, seen, options):
    x = tokens(500)
    exact = expected(Parent(**options).moe, x)
    plain, calibrated = (expected(Parent(**options).moe.quantize(format, states), x) for states in (None, seen))
    assert relative_error(calibrated, exact) < 1.1 * relative_error(plain, exact)


def test_a_massive_activation_of_one_token_is_not_smoothed():
    """As at a text's first token. It is its row's largest, and its weights their columns', so both round exactly."""
    activations, matrix = tokens(500), tokens(64)
    activations[0, 7], matrix[7] = 1e4, 0
    matrix[7, :3] = 30
    assert (smoothing(activations, np.ones((500, 1)), matrix, "w8a8") == 1).all()


def test_only_calibrated_eight_bit_layers_have_one():
    assert arrays(smoothed("fp8"))["moe.smooth_scale"].shape == (6, 64)
    for parent in (Parent(format="w8a8"), smoothed("wint8")):
        assert parent.moe.smooth_scale is None and "moe.smooth_scale" not in parent.state_dict()


def test_loading_adds_replaces_and_removes_it(device, tmp_path):
    grouped = Parent(seed=4)
    grouped.moe.quantize("wint4", group_size=64)
    target = Parent(seed=9)
    for source in (
        smoothed(),
        smoothed("fp8", seed=1),
        Parent(2, "fp8"),
        smoothed(),
        Parent(3, "wint4"),
        grouped,
        smoothed(),
        Parent(),
    ):
        paddle.save(source.state_dict(), str(tmp_path / "state"))
        assert target.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
        assert_same_state(target, arrays(source))
        assert_same_bits(check(target, tokens(9)), check(source, tokens(9)))


def test_loading_the_router_alone_keeps_it():
    parent, before = smoothed(), arrays(smoothed())
    with pytest.warns(UserWarning, match="Skip loading"):
        parent.set_state_dict({"moe.router.weight": before["moe.router.weight"]})
    assert_same_state(parent, before)


@pytest.mark.parametrize("cast", CASTS)
def test_casts_leave_it_alone(cast):
    parent = smoothed()
    before = arrays(parent)["moe.smooth_scale"]
    CASTS[cast](parent)
    assert_same_bits(arrays(parent)["moe.smooth_scale"], before)


def test_it_is_set_with_its_w2(device):
    parent, source = Parent(), smoothed()
    weights, factors = source.moe.expert_weights(), source.moe.smooth_scale
    parent.moe.set_expert_weights(*weights, factors)
    assert_same_state(parent, arrays(source))
    for arguments, message in [
        ((weights[0], Parent().moe.w2, factors), "w2 must be quantised to w8a8 or fp8"),
        ((*weights, np.ones((6, 63))), r"smooth_scale has shape \[6, 63\] but must have shape \[6, 64\]"),
        ((*weights, np.full((6, 64), np.nan)), r"smooth_scale\[0, 0\] is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            parent.moe.set_expert_weights(*arguments)
        assert_same_state(parent, arrays(source))
    parent.moe.set_expert_weights(*weights)
    assert "moe.smooth_scale" not in parent.state_dict()


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
def test_a_smoothed_layer_trains_its_router_like_the_original(full_graph):
    x, parent = tokens(200), smoothed(expert_bias=True)
    found = gradients(parent, x, paddle.jit.to_static(parent, full_graph=full_graph))
    original = gradients(Parent(expert_bias=True), x)
    assert set(found) == set(original) - {"moe.w1", "moe.w2"}
    for name in found:
        assert relative_error(found[name], original[name]) < 0.05, name


def test_group_size_reaches_both_weights():
    for calibration in (None, tokens(100)):
        layer = pmo.nn.MoE(HIDDEN, 192, 2, 1).quantize("wint4", calibration, group_size=128)
        assert [weight.group_size for weight in layer.expert_weights()] == [64, 128]  # 64 rows are one group of either
    with pytest.raises(ValueError, match="group_size is 128 but must be None for w8a8"):
        Parent().moe.quantize("w8a8", tokens(5), group_size=128)


def test_paddles_distributed_loader_cannot_skip_it(tmp_path):
    x = paddle.randn([32, 64])
    saved, calibrated, plain = (pmo.nn.MoE(64, 64, 2, 2).quantize("w8a8", given) for given in (x, x[:1], None))
    paddle.distributed.save_state_dict(saved.state_dict(structured_name_prefix="moe."), str(tmp_path))
    before = plain(x)
    with pytest.raises(ValueError, match=r"moe\.smooth_scale, which its w2 needs"):
        paddle.distributed.load_state_dict({"moe": plain.state_dict()}, str(tmp_path))
    assert paddle.equal_all(plain(x), before)
    if not PADDLE_2:  # whose loader needs a GPU
        paddle.distributed.load_state_dict(calibrated.state_dict(structured_name_prefix="moe."), str(tmp_path))
        assert paddle.equal_all(calibrated(x), saved(x))
