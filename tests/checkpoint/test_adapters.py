"""Adapters' files in each layout, against the updates that were written into them; and those that are refused."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.adapters.stored import StoredAdapter
from paddle_moe_ops.checkpoint.reader import Checkpoint
from tests.model import small_models
from tests.model.small_models import EXPERTS, HIDDEN
from tests.support.checkpoints import safetensors
from tests.support.damage import JSON, may_be_refused
from tests.support.tensors import rounded

LAYER = "model.layers.1"
BLOCK, BOTH = f"{LAYER}.mlp.experts", ["experts.gate_up_proj", "experts.down_proj"]
SHAPES = {"gate_up_proj": (HIDDEN, 2 * HIDDEN), "down_proj": (HIDDEN, HIDDEN)}  # the second is square
PEFT = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_parameters": BOTH, "peft_version": "0.22.0"}
FORMERS = {"r": 2, "lora_alpha": 6, "tensor_model_parallel_size": -1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_models.save(tmp_path_factory.mktemp("model"))


def factors(rank=2, dtype="float32"):
    """a [E, inputs, rank] and b [E, rank, outputs] of each product."""
    normal = np.random.default_rng(rank).standard_normal
    return {
        name: (rounded(normal((EXPERTS, inputs, rank)), dtype), rounded(normal((EXPERTS, rank, outputs)), dtype))
        for name, (inputs, outputs) in SHAPES.items()
    }


def linear(module, a, b):
    return {f"base_model.model.{module}.lora_A.weight": a.T, f"base_model.model.{module}.lora_B.weight": b.T}


def stacked(products, swapped=False):
    tensors = {}
    for module, (a, b) in zip([f"{BLOCK}.base_layer", BLOCK][-len(products) :], products.values(), strict=True):
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if swapped else (a, b)
        by_rank = [b[expert, rank] for rank in range(b.shape[1]) for expert in range(EXPERTS)]
        tensors |= linear(module, np.hstack(list(a)), np.stack(by_rank))
    return tensors


def formers_linear(module, a, b):
    return {f"{module}.lora_A": a, f"{module}.lora_B": b}


def zeros(module, inputs, outputs, rank=2, layout=linear):
    return layout(module, np.zeros((inputs, rank), np.float32), np.zeros((rank, outputs), np.float32))


def save(folder, tensors, config):
    folder, tensors = Path(folder), {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    names = ("adapter_config.json", "adapter_model.safetensors")
    if "tensor_model_parallel_size" in config or "tensor_parallel_degree" in config:
        names = ("lora_config.json", "peft_model-00001-of-00001.safetensors")
        index = {"weight_map": dict.fromkeys(tensors, names[1])}
        (folder / "peft_model.safetensors.index.json").write_text(json.dumps(index))
    (folder / names[0]).write_text(json.dumps(config))
    safetensors.save_file(tensors, folder / names[1])
    return folder


def assert_reads(base, tensors, config, products, scale):
    with tempfile.TemporaryDirectory() as folder:
        adapter = StoredAdapter(save(folder, tensors, config), Checkpoint(base), 2, 16)
        updates = adapter.block(1).routed
        adapter.refuse_unused()
        for name, (a, b, own_scale) in zip(SHAPES, updates, strict=True):
            expected = scale * np.matmul(*map(np.float64, products[name])) if name in products else 0
            np.testing.assert_allclose(own_scale * np.float64(a) @ np.float64(b), expected, rtol=0, atol=1e-4)
        return [update.rank for update in updates]


@settings(max_examples=40, deadline=None)
@given(
    st.integers(1, 5),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from([["gate_up_proj"], ["down_proj"], [*SHAPES]]),
    st.sampled_from(["0.18.1", "0.19.0", "0.19.1", "0.22.0"]),
    st.booleans(),
)
def test_pefts_stacks_in_either_layout(base, rank, dtype, names, version, rslora):
    products = {name: factors(rank, dtype)[name] for name in names}
    config = PEFT | {"r": rank, "use_rslora": rslora, "target_parameters": names[::-1], "peft_version": version}
    tensors = stacked(products, swapped=version < "0.19.1")
    assert_reads(base, tensors, config, products, 6 / (math.sqrt(rank) if rslora else rank))


@settings(max_examples=40, deadline=None)
@given(
    st.dictionaries(
        st.tuples(st.integers(0, EXPERTS - 1), st.integers(0, 2)),
        st.tuples(st.integers(1, 3), st.integers(-4, 4)),
        min_size=1,
    ),
    st.sampled_from([("mlp", "gate_proj", "up_proj", "down_proj"), ("block_sparse_moe", "w1", "w3", "w2")]),
)
def test_any_experts_with_any_ranks_and_alphas(base, adapted, spelling):
    (block, *parts), generator = spelling, np.random.default_rng(0)
    tensors, ranks, alphas, expected = {}, {}, {}, np.zeros((3, EXPERTS, HIDDEN, HIDDEN))
    for (expert, part), (rank, alpha) in adapted.items():
        a, b = (generator.standard_normal(shape, np.float32) for shape in ((HIDDEN, rank), (rank, HIDDEN)))
        name = f"experts.{expert}.{parts[part]}"
        tensors |= linear(f"{LAYER}.{block}.{name}", a, b)
        ranks[name], alphas[name], expected[part, expert] = rank, alpha, alpha / rank * a @ b
    products = {"gate_up_proj": (np.eye(HIDDEN), np.concatenate(expected[:2], -1))}
    products["down_proj"] = np.eye(HIDDEN), expected[2]
    assert_reads(base, tensors, {"peft_type": "LORA", "rank_pattern": ranks, "alpha_pattern": alphas}, products, 1)


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 5), st.booleans(), st.booleans())
def test_paddleformers_experts_keep_their_rank(base, rank, is_stacked, rslora):
    products, tensors = factors(rank), {}
    for name, (a, b) in products.items():
        if is_stacked:
            tensors |= {f"{BLOCK}.{name}_lora_A": a, f"{BLOCK}.{name}_lora_B": b}
        for expert in () if is_stacked else range(EXPERTS):
            tensors |= formers_linear(f"{BLOCK}.{expert}.{name.replace('gate_up', 'up_gate')}", a[expert], b[expert])
    config, scale = FORMERS | {"r": rank, "rslora": rslora}, 6 / (math.sqrt(rank) if rslora else rank)
    assert assert_reads(base, tensors, config, products, scale) == [rank, rank]


def loads_or_is_refused(base, tensors, config):
    with tempfile.TemporaryDirectory() as folder, may_be_refused(folder):
        model = pmo.load(base, adapter=save(folder, tensors, config))
        assert model([[1, 2]]).shape == [1, 2, small_models.VOCABULARY]


@settings(max_examples=100, deadline=None)
@given(
    st.booleans(),
    st.sampled_from([*PEFT, "rank_pattern", "alpha_pattern", "rslora", "auto_mapping", "init_lora_weights", "bias"]),
    JSON,
)
def test_no_config_crashes_a_reader(base, is_pefts, key, value):
    tensors = stacked(factors()) if is_pefts else zeros(f"{BLOCK}.0.down_proj", HIDDEN, HIDDEN, layout=formers_linear)
    loads_or_is_refused(base, tensors, (PEFT if is_pefts else FORMERS) | {key: value})


@settings(max_examples=100, deadline=None)
@given(
    st.booleans(),
    st.sampled_from(
        ["mlp.experts", "mlp.experts.down_proj", "mlp.experts.0.up_gate_proj", "self_attn.qkv_proj", "mlp.gate"]
    ),
    *[st.lists(st.sampled_from([0, 2, 3, EXPERTS, 2 * EXPERTS, HIDDEN, 2 * HIDDEN]), max_size=3)] * 2,
)
def test_no_shapes_crash_a_reader(base, is_pefts, module, a, b):
    layout, config = (linear, PEFT | {"target_parameters": BOTH[1:]}) if is_pefts else (formers_linear, FORMERS)
    loads_or_is_refused(base, layout(f"{LAYER}.{module}", np.ones(a, np.float32), np.ones(b, np.float32)), config)


STACKS, DOWN = stacked(factors()), stacked({"down_proj": factors()["down_proj"]})
QKV = zeros(f"{LAYER}.self_attn.qkv_proj", HIDDEN, 128, layout=formers_linear)
OPTIONS = {"use_dora": True, "bias": "all", "lora_bias": True, "modules_to_save": ["lm_head"], "peft_type": "IA3"}
OPTIONS |= {"init_lora_weights": "pissa", "layer_replication": [[0, 2]], "task_type": "SEQ_CLS", "next_years_way": 1}
REFUSED = {
    **{f"{key} is": (STACKS, PEFT | {key: value}) for key, value in OPTIONS.items()},
    **{f"{key} is": (QKV, FORMERS | {key: 2}) for key in ("loraga", "trainable_bias", "tensor_model_parallel_size")},
    "differ on the order of qkv_proj": (QKV, {"r": 2, "tensor_parallel_degree": -1}),
    "could belong to gate_up_proj or to down_proj": (DOWN, PEFT),
    "target_parameters names 0": (STACKS, PEFT | {"target_parameters": None}),
    "square experts fit both": (DOWN, PEFT | {"target_parameters": BOTH[1:], "peft_version": "0.19.1.dev0@abc"}),
    "is Unsloth's": (STACKS, PEFT | {"auto_mapping": {"unsloth_fixed": True}}),
    "not rank 4 for each of the model's 4 experts": (STACKS, PEFT | {"r": 4}),
    "has no lora_B beside it": (dict(list(STACKS.items())[:3]), PEFT),
    "lora_embedding_A is not the LoRA factor": (STACKS | {"model.embed_tokens.lora_embedding_A": np.ones(1)}, PEFT),
    "holds NaN": ({name: array * np.nan for name, array in STACKS.items()}, PEFT),
    "adapts the same matrix": (STACKS | zeros(f"{BLOCK}.0.up_proj", HIDDEN, HIDDEN), PEFT),
    r"k_proj has \[64, 32\]; the adapter is for another": (zeros(f"{LAYER}.self_attn.k_proj", HIDDEN, HIDDEN), PEFT),
    "experts.4.up_proj.lora_A.weight adapts nothing": (zeros(f"{BLOCK}.4.up_proj", HIDDEN, HIDDEN), PEFT),
    "layers.2.self_attn.q_proj.lora_A.weight adapts nothing": (zeros("model.layers.2.self_attn.q_proj", 64, 64), PEFT),
    "rank 300, but experts take at most": (zeros(f"{BLOCK}.0.up_proj", HIDDEN, HIDDEN, 300), PEFT | {"r": 300}),
    "adapts no layer of the language model": (zeros("model.visual.blocks.0.attn.qkv", 8, 8), PEFT),
    "differs from the model's own head": (
        STACKS | {"base_model.model.lm_head.base_layer.weight": np.ones((small_models.VOCABULARY, HIDDEN), "f4")},
        PEFT,
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(base, tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        pmo.load(base, adapter=save(tmp_path, *REFUSED[cause]))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "holds no adapter"),
        (["adapter_config.json", "lora_config.json"], "has both"),
        (["adapter_config.json", "adapter_model.bin"], "is a pickle"),
        (["lora_config.json", "lora_model_state.pdparams"], "is a pickle"),
    ],
)
def test_folders_without_one_readable_adapter(base, tmp_path, files, cause):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=cause):
        pmo.load(base, adapter=tmp_path)
