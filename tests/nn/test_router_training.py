"""What reaches the router: padded batches, recompute, and a choice of one expert."""

import warnings

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import paddle_moe_ops as pmo
from tests.nn.test_training import FULL_GRAPH
from tests.support.layer_cases import HIDDEN, Parent, assert_all_close, tokens
from tests.support.tensors import assert_same_bits, rounded, to_numpy, to_tensor

MASK = np.arange(7) < np.array([[7], [2], [0]])


class Padded(Parent):
    def forward(self, x, mask):
        y, routing = self.moe(x, return_routing=True, token_mask=mask)
        loss = pmo.load_balancing_loss(routing.logits, routing.ids, token_mask=mask)
        return y, routing.counts, loss + pmo.router_z_loss(routing.logits, token_mask=mask)


def check_padded(parent, run, mask):
    """Against the same tokens with no padding."""
    x = tokens(*mask.shape)
    y, counts, loss = run(to_tensor(x), to_tensor(mask))
    expected = parent(to_tensor(x[mask.astype(bool)]), None)
    assert_same_bits(to_numpy(counts), to_numpy(expected[1]))
    assert to_numpy(counts).sum() == 2 * mask.astype(bool).sum()
    assert float(loss) == pytest.approx(float(expected[2]), rel=1e-3)
    return y, loss, expected[2]


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float32", "bfloat16"])
def test_padding_is_left_out_of_the_counts_and_the_losses(device, dtype):
    parent, router_gradients = Padded(), []
    y, *losses = check_padded(parent, parent, rounded(MASK, dtype))
    assert_same_bits(to_numpy(y), to_numpy(parent.moe(to_tensor(tokens(3, 7)))))
    for loss in losses:
        loss.backward()
        router_gradients.append({"router": to_numpy(parent.moe.router.weight.grad).copy()})
        parent.clear_gradients()
    assert_all_close(*router_gradients, 2e-3 if device == "gpu" else 1e-5)  # TF32


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
@pytest.mark.slow
def test_padding_in_a_static_graph(full_graph):
    static = paddle.jit.to_static(Padded(), full_graph=full_graph)
    for mask in (MASK, ~MASK):
        check_padded(Padded(), static, mask)
    with paddle.no_grad():
        check_padded(Padded(), paddle.jit.to_static(Padded(), full_graph=full_graph), MASK)


@pytest.mark.parametrize("full_graph", FULL_GRAPH)
def test_a_static_layer_returns_a_routing_with_named_fields(full_graph):
    arguments = to_tensor(tokens(3, 7)), True, to_tensor(MASK)
    _, routing = paddle.jit.to_static(Parent().moe, full_graph=full_graph)(*arguments)
    assert_same_bits(to_numpy(routing.counts), to_numpy(Parent().moe(*arguments)[1].counts))


def test_padding_and_group_score_in_an_export(tmp_path):
    parent = Padded(dtype="float32", num_groups=2, group_score="max")
    specs = [InputSpec([None, None, HIDDEN], "float32"), InputSpec([None, None], "int64")]
    paddle.jit.save(parent, str(tmp_path / "model"), specs)
    for mask in (MASK, MASK[:2, :5]):
        check_padded(parent, paddle.jit.load(str(tmp_path / "model")), mask.astype(np.int64))


def test_a_mask_of_another_shape():
    with pytest.raises(ValueError, match=r"token_mask has shape \[7\] but must have shape \[3, 7\]"):
        Parent().moe(to_tensor(tokens(3, 7)), True, to_tensor(MASK[0]))


def balancing(routing):
    return pmo.load_balancing_loss(routing.logits, routing.ids)


def gradients_of(step):
    """`step` gives a loss from a layer and its tokens."""
    layer, x = Parent().moe, to_tensor(tokens(3, 7), stop_gradient=False)
    step(layer, x).backward()
    return {name: to_numpy(tensor.grad) for name, tensor in [("x", x), *layer.named_parameters()]}


def directly(function, *arguments):
    return function(*arguments)


def reentrant(function, *arguments):
    return recompute(function, *arguments, preserve_rng_state=False)


def not_reentrant(function, *arguments):
    return recompute(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def loss_outside(run, layer, x):
    y, routing = run(layer, x, True)
    return y.square().mean() + balancing(routing)


def loss_inside(run, layer, x):
    def block(x):
        y, routing = layer(x, True)
        return y, balancing(routing)

    y, loss = run(block, x)
    return y.square().mean() + loss


def loss_stored(run, layer, x):
    losses = []

    def block(x):
        y, routing = layer(x, True)
        losses.append(balancing(routing))
        return y

    return run(block, x).square().mean() + losses[0]


def fields_as_results(run, layer, x):
    def block(x):
        y, routing = layer(x, True)
        return y, *routing

    y, *fields = run(block, x)
    return y.square().mean() + balancing(pmo.nn.Routing(*fields))


def counts_only(run, layer, x):
    y, routing = run(layer, x, True, to_tensor(MASK))
    return y.square().mean() * float(routing.counts.max()) * float(routing.logits.max())


def routings_in_a_list(run, layer, x):
    def block(x):
        (y, first), (z, second) = layer(x, True), layer(2 * x, True)
        return [first, second], y + z

    routings, y = run(block, x)
    return y.square().mean() * float(routings[1].counts.max())


@pytest.mark.parametrize(
    ("run", "step"),
    [
        (not_reentrant, loss_outside),
        (not_reentrant, loss_inside),
        (not_reentrant, loss_stored),
        (not_reentrant, fields_as_results),
        (reentrant, loss_inside),
        (reentrant, fields_as_results),
        (reentrant, counts_only),
        (reentrant, routings_in_a_list),
    ],
)
def test_routing_through_recompute(device, run, step):
    expected = gradients_of(lambda layer, x: step(directly, layer, x))
    assert_all_close(gradients_of(lambda layer, x: step(run, layer, x)), expected, 1e-5)


@pytest.mark.parametrize("loss", [balancing, lambda routing: routing.weights.sum(), lambda routing: routing[0].sum()])
@pytest.mark.parametrize("with_y", [False, True])
def test_a_gradient_that_reentrant_recompute_would_drop_is_refused(loss, with_y):
    y, routing = reentrant(Parent().moe, to_tensor(tokens(9), stop_gradient=False), True)
    with pytest.raises((RuntimeError, OSError), match="pass use_reentrant=False"):  # Paddle may wrap a hook's error
        (loss(routing) + y.sum() if with_y else loss(routing)).backward()


def test_a_routing_made_under_no_grad_is_a_plain_constant():
    with paddle.no_grad():
        _, routing = Parent().moe(to_tensor(tokens(9)), True)
    assert type(routing) is pmo.nn.Routing
    assert balancing(routing).stop_gradient


def test_renormalizing_one_expert_warns_whoever_trains_the_router():
    layer, x = pmo.nn.MoE(HIDDEN, 8, 4, top_k=1), to_tensor(tokens(9), stop_gradient=False)
    for run in (layer, lambda x: pmo.route(x, 1)):
        with pytest.warns(UserWarning, match="the router gets no gradient .* pass renormalize=False"):
            run(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*renormalize")
        with paddle.no_grad():
            layer(x)
        layer.eval()
        layer(x)
        layer.train()
        layer.router.weight.stop_gradient = True
        layer(x)
        mended = pmo.nn.MoE(HIDDEN, 8, 4, top_k=1, renormalize=False)
        mended(x).sum().backward()
    assert np.abs(to_numpy(mended.router.weight.grad)).min() > 0
