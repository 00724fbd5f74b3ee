"""Cutting, saving and loading shares. None of these communicates, so one process plays every rank."""

import copy

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.distributed import set_state_dicts, shard
from tests.distributed.layers import EXPERTS, Model, part_of
from tests.support.layer_cases import HIDDEN, arrays, tokens
from tests.support.tensors import assert_same_bits, relative_error, to_numpy, to_tensor

QUANTIZED = {
    "wint2": ("wint2", {}),
    "wint2-permuted": ("wint2", {"k_order": "permuted"}),
    **{format: (format, {}) for format in ("wint2.5", "wint2.75", "trellis2.5", "wint4", "wint8", "w8a8", "fp8")},
    "wint4-64": ("wint4", {"group_size": 64}),
    "wint4-128": ("wint4", {"group_size": 128}),
    "wint8-128": ("wint8", {"group_size": 128}),
    "wint4-32": ("wint4", {"group_size": 32}),
    "wint4-128-zeros": ("wint4", {"group_size": 128, "zero_point": True}),
    "wint8-zeros": ("wint8", {"zero_point": True}),
    **{format: (format, {}) for format in ("mxfp4", "nvfp4", "fp8_block")},
}


def group(rank, ranks):
    """One with no connections, in which this process has that rank."""
    members = list(range(1, ranks))
    members.insert(rank, 0)
    return paddle.distributed.collective.Group(rank, 1, members)


def shards(whole, mode, ranks):
    models = [copy.deepcopy(whole) for _ in range(ranks)]
    for rank, model in enumerate(models):
        assert shard(model.moe, group(rank, ranks), mode) is model.moe
    return models


def values(model):
    """The state, with quantised weights expanded."""
    state = {name: array for name, array in arrays(model).items() if name != "moe.shard_bounds"}
    for name, weight in zip(("moe.w1", "moe.w2"), model.moe.expert_weights(), strict=True):
        if isinstance(weight, pmo.QuantizedWeight):
            state[name] = to_numpy(weight.dequantize())
    return state


def assert_holds_its_part(model, whole, mode, rank, ranks):
    found = values(model)
    assert set(found) == set(whole)
    for name, array in whole.items():
        assert_same_bits(found[name], part_of(name, array, mode, rank, ranks, model.moe.gated))


def check_every_move(whole, fresh, degrees):
    """Shard at each mode and degree; then load that at the next, and as a whole layer."""
    expected = values(whole)
    for (mode, ranks), (next_mode, next_ranks) in zip(degrees, [*degrees[1:], degrees[0]], strict=True):
        saved = shards(whole, mode, ranks)
        for rank, model in enumerate(saved):
            assert_holds_its_part(model, expected, mode, rank, ranks)
        for rank, model in enumerate(shards(fresh, next_mode, next_ranks)):
            assert set_state_dicts(model, (part.state_dict() for part in saved[::-1])) == ([], [])
            assert_holds_its_part(model, expected, next_mode, rank, next_ranks)
        merged = copy.deepcopy(fresh)
        set_state_dicts(merged, [part.state_dict() for part in saved])
        assert_holds_its_part(merged, expected, mode, 0, 1)


@pytest.mark.parametrize("options", [{}, {"gated": False}, {"dtype": "bfloat16"}])
def test_plain_layers_move_between_degrees(device, options):
    degrees = [("expert", 2), ("expert", 7), ("tensor", 4), ("tensor", 3)]
    check_every_move(Model(**options), Model(seed=1, **options), degrees)


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.slow
def test_quantised_layers_move_between_degrees_with_no_loss(device, kind):
    format, options = QUANTIZED[kind]
    whole, fresh = Model(384, format, experts=3, quantize=options), Model(384, seed=1, experts=3)
    check_every_move(whole, fresh, [("expert", 2), ("tensor", 2), ("tensor", 3), ("tensor", 6)])


@pytest.mark.parametrize("format", [None, "wint2"])
@pytest.mark.parametrize("mode", ["expert", "tensor"])
def test_the_work_of_eight_ranks_sums_to_the_whole_layers(device, mode, format):
    whole = Model(8 * 192 if mode == "tensor" else 64, format, experts=9, dtype="bfloat16")
    x = to_tensor(tokens(21, dtype="bfloat16"))
    routing = pmo.route(to_tensor(tokens(21)[:, :9]), 3)
    expected, total = to_numpy(whole.moe.run_experts(x, *routing, adds_b2=False)), 0
    for model in shards(whole, mode, 8):
        total += to_numpy(model.moe.run_experts(x, *routing, adds_b2=False)).astype(float)
    assert relative_error(total, expected) <= 1e-2


@pytest.mark.parametrize(("count", "top_k", "experts", "ranks"), [(1, 1, 64, 64), (70, 8, 61, 8), (5000, 6, 1024, 3)])
def test_the_plan_sends_a_token_once_to_each_owner(device, count, top_k, experts, ranks):
    ids = np.random.default_rng(0).integers(-1, experts + 1, (count, top_k), np.int32)
    sent, rows, counts = map(to_numpy, call("pmo_plan_exchange", to_tensor(ids), experts, ranks))
    held = [part_of("w1", np.arange(experts), "expert", rank, ranks) for rank in range(ranks)]
    wanted = [np.flatnonzero(np.isin(ids, owned).any(-1)) for owned in held]
    assert counts.tolist() == [*map(len, wanted)]
    assert sent.tolist() == [*np.concatenate(wanted), *[-1] * (ids.size - counts.sum())]
    assert sorted(rows[rows >= 0]) == [*range(counts.sum())]
    assert (sent[rows[rows >= 0]] == np.nonzero(rows >= 0)[0]).all()


@pytest.mark.parametrize("format", ["keep", "wint2", "wint4"])
@pytest.mark.parametrize("mode", ["expert", "tensor"])
def test_from_pretrained_reads_one_share(device, tmp_path, mode, format):
    from tests.support import checkpoints

    folder = checkpoints.save(tmp_path / "source")
    if format != "keep":
        assert checkpoints.command("quantize", folder, tmp_path / "out", "--format=keep", f"--rule=2={format}") == 0
        folder = tmp_path / "out"
    for rank in range(3):
        expected = shard(pmo.nn.MoE.from_pretrained(folder, 2), group(rank, 3), mode)
        layer = pmo.nn.MoE.from_pretrained(folder, 2, group=group(rank, 3), mode=mode, tokens="replicated")
        assert layer.sharding.tokens == "replicated"
        assert format != "keep" or (layer.w1.no_sync and layer.w2.no_sync)
        assert arrays(layer).keys() == arrays(expected).keys()
        for name, array in arrays(expected).items():
            assert_same_bits(arrays(layer)[name], array)
    if format != "keep":
        with pytest.raises(ValueError, match=f"192 channels of {format} experts into equal multiples of 64"):
            pmo.nn.MoE.from_pretrained(folder, 2, group=group(0, 2), mode="tensor")


@pytest.mark.parametrize(("format", "dtype"), [(None, "bfloat16"), ("wint2", "float32")])
@pytest.mark.parametrize("return_numpy", [False, True])
def test_through_files(tmp_path, format, dtype, return_numpy):
    whole, merged = Model(128, format, dtype=dtype), Model(128, seed=1, dtype=dtype)
    for rank, model in enumerate(shards(whole, "tensor", 2)):
        paddle.save(model.state_dict(), f"{tmp_path}/{rank}")
    set_state_dicts(merged, (paddle.load(f"{tmp_path}/{rank}", return_numpy=return_numpy) for rank in (0, 1, 0)))
    for name, array in arrays(whole).items():
        assert_same_bits(arrays(merged)[name], array)


def test_parameters_keep_their_identity_and_lose_their_old_gradients():
    model = Model()
    model.moe.w2.stop_gradient = True
    model(to_tensor(tokens(4))).sum().backward()
    before = dict(model.named_parameters())
    shard(model.moe, group(1, 2))
    assert all(weight is before[name] for name, weight in model.named_parameters())
    assert model.moe.w2.stop_gradient
    (model.moe.w1 * 2).sum().backward()
    assert_same_bits(to_numpy(model.moe.w1.grad), np.full((4, HIDDEN, 100), 2, np.float32))


@pytest.mark.parametrize(("mode", "own"), [("expert", {"b2"}), ("tensor", set())])
def test_only_the_shards_are_marked(mode, own):
    layer = copy.deepcopy(shard(Model().moe, group(0, 2), mode))
    layer.to(dtype="float16")
    for attribute in ("no_sync", "is_distributed"):
        marked = {name for name, tensor in layer.state_dict().items() if getattr(tensor, attribute, False)}
        assert marked == {"w1", "w2", "b1"} | own


def test_quantising_after_sharding():
    (whole := Model(128)).moe.quantize("wint2")
    (_, late), (_, early) = shards(Model(128), "expert", 2), shards(whole, "expert", 2)
    with pytest.raises(ValueError, match="quantise it first"):
        late.moe.quantize("wint2", tokens(9))
    with pytest.raises(ValueError, match="quantise it first"):
        shards(Model(128), "tensor", 2)[0].moe.quantize("wint2")
    late.moe.quantize("wint2")
    assert_same_bits(to_numpy(late.moe.w1), to_numpy(early.moe.w1))
    set_state_dicts(late, [Model(128).state_dict()])
    assert late.moe.w1.no_sync


def test_one_process_keeps_the_layer_whole():
    model = Model()
    before = to_numpy(model(to_tensor(tokens(4))))
    shard(model.moe, None)
    assert_same_bits(to_numpy(model(to_tensor(tokens(4)))), before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 1],), TypeError, "group is a list but must be a group"),
        ((group(0, 2), "pipeline"), ValueError, "mode is 'pipeline' but must be one of expert, tensor"),
        ((group(0, 2), "expert", "both"), ValueError, "tokens is 'both' but must be one of split, replicated"),
        ((group(0, 8),), ValueError, f"group has 8 ranks but must have at most {EXPERTS}"),
        ((group(0, 2), "tensor"), ValueError, "the 192 channels of wint2 experts into equal multiples of 64"),
    ],
)
def test_a_refusal_leaves_the_layer_whole(arguments, error, message):
    model = Model(192, "wint2")
    before = to_numpy(model(to_tensor(tokens(4))))
    with pytest.raises(error, match=message):
        shard(model.moe, *arguments)
    assert_same_bits(to_numpy(model(to_tensor(tokens(4)))), before)


def test_one_process_needs_no_preparing():
    model, clip = Model(), pmo.distributed.clip_grad_norm_
    assert pmo.distributed.prepare_training(model) is model
    model(to_tensor(tokens(4))).sum().backward()
    assert float(clip(model.parameters(), 0.5)) > 0.5
    assert [float(clip(model.parameters(), 9)) for _ in range(2)] == pytest.approx([0.5, 0.5])
    with pytest.raises(ValueError, match=r"max_norm is -1\.0"):
        clip(model.parameters(), -1)
    with pytest.raises(TypeError, match="model is a list"):
        pmo.distributed.prepare_training(model.parameters())
    with pytest.raises(TypeError, match="copies is a list"):
        pmo.distributed.prepare_training(model, [0, 1])


def test_only_a_whole_moe_layer_is_sharded():
    with pytest.raises(TypeError, match="layer is a Model"):
        shard(Model(), group(0, 2))
    with pytest.raises(ValueError, match="already sharded"):
        shard(shard(Model().moe, group(0, 2)), group(0, 2))


def test_set_state_dict_takes_only_the_same_share():
    whole = Model(experts=8)
    (first, second), (other, _) = shards(whole, "expert", 2), shards(Model(seed=1, experts=8), "expert", 2)
    for target, source in ((first, second), (first, whole), (whole, first)):
        with pytest.raises(ValueError, match=r"load it with distributed\.set_state_dicts"):
            target.set_state_dict(source.state_dict())
    other.set_state_dict(first.state_dict())
    assert_holds_its_part(other, values(whole), "expert", 0, 2)


def test_bad_state_dicts_change_nothing():
    def states(mode, ranks, **options):
        return [model.state_dict() for model in shards(Model(128, **options), mode, ranks)]

    model = Model(128, seed=1)
    before, halves = values(model), states("tensor", 2)
    for state_dicts, error, message in [
        (halves[0], TypeError, "state_dicts is one state_dict"),
        (["rank-0.pdparams"], TypeError, "state_dicts holds a str"),
        ([], ValueError, "state_dicts is empty"),
        (halves[:1], ValueError, r"channels \[range\(0, 64\)\] of expert 0 in w1"),
        (states("expert", 2)[:1], ValueError, "nothing of expert 3 in w1"),
        ([halves[0], states("tensor", 2, format="wint2")[1]], ValueError, "w1 is .*float32.* and .*wint2"),
        ([Model(64).state_dict()], ValueError, r"w1 has shape \[7, 64, 128\] but must have shape \[7, 64, 256\]"),
        (states("expert", 2, experts=9), ValueError, r"shard_bounds is \[4, 9, 0, 128\]"),
        ([*halves, states("tensor", 2, seed=2)[1]], ValueError, "two versions of expert 0 in moe.w1"),
        ([*halves, states("tensor", 4)[3]], ValueError, "two versions of expert 0 in moe.w1"),
        ([halves[0] | {"moe.shard_bounds": [0, 7, 0, 64]}], TypeError, "shard_bounds is a list"),
        ([halves[0] | {"moe.shard_bounds": np.float32([0, 7, 0, 64])}], ValueError, r"shard_bounds is \[0.0"),
        ([states("tensor", 2, format="wint2", seed=seed)[seed] for seed in (0, 1)], ValueError, "not cut from one"),
    ]:
        with pytest.raises(error, match=message):
            set_state_dicts(model, state_dicts)
        assert_holds_its_part(model, before, "expert", 0, 1)


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("2.weight", np.zeros((3, 3), np.float32), ValueError, r"2.weight has shape \[3, 3\]"),
        ("2.bias", np.zeros(2), TypeError, "2.bias is float64 but must be float32"),
        ("2.bias", "text", TypeError, "2.bias is a str"),
        ("1.moe.router.weight", np.zeros((HIDDEN, 8), np.float32), ValueError, "1.moe.router.weight .*has shape"),
        ("1.moe.b1", np.zeros((EXPERTS, 128), np.float16), TypeError, "1.moe.b1 .*is float16"),
        ("1.moe.w1", np.zeros((EXPERTS, HIDDEN, 128), np.float16), TypeError, "1.moe.w1 .*is float16"),
        ("1.moe.w2", np.zeros((EXPERTS, 64, HIDDEN), np.float32), ValueError, "smooth_scale is given"),
        ("1.moe.smooth_scale", np.full((EXPERTS, 64), np.nan, np.float32), ValueError, "smooth_scale"),
    ],
)
def test_a_fault_late_in_the_state_changes_nothing_before_it(key, value, error, message):
    def stack(format, seed):
        return paddle.nn.Sequential(Model(64, format, seed), Model(64, format, seed), paddle.nn.Linear(HIDDEN, 2))

    model = stack(None, 1)
    for block in (model[0], model[1]):
        shard(block.moe, group(1, 2))
    before = arrays(model)
    with pytest.raises(error, match=message):
        set_state_dicts(model, [{**stack("w8a8", 0).state_dict(), key: value}])
    assert arrays(model).keys() == before.keys()
    for name, array in arrays(model).items():
        assert_same_bits(array, before[name])


def test_a_16_bit_router_loads_into_a_float32_one():
    saved, model = shards(Model(dtype="bfloat16"), "expert", 2), Model(seed=1, dtype="bfloat16", router_dtype="float32")
    set_state_dicts(model, [part.state_dict() for part in saved])
    assert_same_bits(to_numpy(model.moe.router.weight), to_numpy(saved[0].moe.router.weight).astype(np.float32))


def test_every_rank_refuses_a_stale_file_of_other_experts():
    saved = [model.state_dict() for model in (*shards(Model(), "expert", 2), shards(Model(seed=2), "expert", 4)[3])]
    for model in shards(Model(seed=1), "expert", 2):
        with pytest.raises(ValueError, match=r"two versions of expert 5 in moe\.w1"):
            set_state_dicts(model, saved)


def test_ranks_that_drifted_apart_load_with_a_warning():
    saved, merged = shards(Model(), "expert", 2), Model(seed=1)
    saved[1].moe.router.weight.set_value(merged.moe.router.weight * 2)
    with pytest.warns(UserWarning, match=r"differ in moe\.router\.weight;"):
        set_state_dicts(merged, [model.state_dict() for model in saved])
    assert_holds_its_part(merged, values(Model()), "expert", 0, 1)


def test_split_tokens_cannot_be_exported(tmp_path):
    model, _ = shards(Model(), "expert", 2)
    with pytest.raises(ValueError, match="only with tokens='replicated'"):
        paddle.jit.save(model, f"{tmp_path}/model", [paddle.static.InputSpec([None, HIDDEN])])


@pytest.mark.parametrize("format", ["w8a8", "fp8"])
def test_each_rank_quantises_its_own_channels(device, format):
    """So the ranks' sum is not the whole layer's result, but it is no further from the unquantised activations'."""
    whole, x = Model(256, format, expert_bias=False, dtype="float16"), tokens(50, dtype="float16")
    routing = pmo.route(to_tensor(tokens(50)[:, :EXPERTS]), 3)
    state = values(whole)
    w2 = state["moe.w2"] * state["moe.smooth_scale"][..., None]
    exact = reference.fused_moe(x, state["moe.w1"], w2, *map(to_numpy, routing))
    alone, *parts = (
        to_numpy(model.moe.run_experts(to_tensor(x), *routing, adds_b2=False)).astype(float)
        for model in (whole, *shards(whole, "tensor", 4))
    )
    assert relative_error(sum(parts), exact) <= 1.05 * relative_error(alone, exact) < 0.1
