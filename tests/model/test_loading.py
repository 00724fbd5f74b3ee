"""Layouts, converted checkpoints, loading in parts, memory, and what is refused."""

import math

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model import memory
from paddle_moe_ops.model.stored_model import StoredModel
from tests.model.small_models import HIDDEN, VOCABULARY, random_ids, random_tensors, save
from tests.support import checkpoints
from tests.support.tensors import relative_error, to_numpy, to_tensor

IDS = random_ids(2, 9)


def logits(folder, **options):
    return to_numpy(pmo.load(folder, **options)(IDS))


def in_paddles_layout(tensors):
    fused = {"q_proj": ("qkv_proj", "k_proj", "v_proj"), "gate_proj": ("up_gate_proj", "up_proj")}
    tensors = {name: array if "embed" in name else array.T for name, array in tensors.items()}
    for name in list(tensors):
        if (first := name.split(".")[-2]) in fused:
            whole, *others = (name.replace(first, other) for other in fused[first])
            tensors[whole] = np.hstack([tensors.pop(part) for part in (name, *others)])
    return {name.replace("model.", "ernie."): array for name, array in tensors.items()}


@pytest.mark.parametrize("tied", [True, False])
def test_ernie_gives_the_same_logits_in_both_layouts(tmp_path, tied):
    tensors = random_tensors(dtype="bfloat16")
    if not tied:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1]
    torch = save(tmp_path / "torch", tensors=tensors, tie_word_embeddings=tied)
    own = save(tmp_path / "paddle", tensors=in_paddles_layout(tensors), tie_word_embeddings=tied)
    np.testing.assert_array_equal(logits(own), logits(torch))


def test_a_fused_projection_of_no_certain_order_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"qkv_proj\.weight has no one order"):
        pmo.load(save(tmp_path, tensors=in_paddles_layout(random_tensors()), num_key_value_heads=4))


def test_a_head_that_is_stored_is_used_even_if_tied(tmp_path):
    tensors = random_tensors()
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    np.testing.assert_array_equal(logits(save(tmp_path / "both", tensors=tensors)), -logits(save(tmp_path / "tied")))


@pytest.mark.parametrize("format", ["wint8", "wint2"])
def test_a_converted_checkpoint_equals_its_source_with_the_converted_block(device, tmp_path, format):
    source = save(tmp_path / "source")
    assert checkpoints.command("quantize", source, tmp_path / "small", "--format", format) == 0
    paddle.set_device(device)
    model, converted = pmo.load(source), pmo.load(tmp_path / "small")
    assert converted.layers[1].mlp.expert_weights()[0].format == format
    model.layers[1].mlp = pmo.nn.MoE.from_pretrained(tmp_path / "small", 1)
    np.testing.assert_array_equal(to_numpy(converted(IDS)), to_numpy(model(IDS)))
    if format == "wint2":
        with pytest.raises(ValueError, match="states the row order 'natural', but k_order is 'permuted'"):
            pmo.load(tmp_path / "small", k_order="permuted")
    else:
        assert relative_error(to_numpy(converted(IDS)), logits(source)) < 0.02


def test_a_layer_at_a_time_gives_the_same_logits(tmp_path, family):
    stored = StoredModel(Checkpoint(save(tmp_path, family)))
    x = stored.load_embedding()(to_tensor(IDS))
    for number in range(stored.num_layers):
        layer = stored.load_layer(number)
        attended = layer.attend(x)
        x = layer(x)
        np.testing.assert_array_equal(to_numpy(attended + layer.mlp(layer.mlp_input(attended))), to_numpy(x))
    np.testing.assert_array_equal(to_numpy(stored.load_head()(x)), logits(tmp_path))


@pytest.mark.parametrize(("dtype", "size"), [(None, 2), ("float16", 2), ("float32", 4)])
def test_each_matrix_is_held_once_in_the_dtype_asked_for(tmp_path, family, dtype, size):
    tensors = random_tensors(family, "bfloat16")
    folder = save(tmp_path, family, tensors)
    held = {tensor.data_ptr(): tensor for tensor in pmo.load(folder, dtype=dtype).state_dict().values()}
    nbytes = sum(math.prod(tensor.shape) * tensor.element_size() for tensor in held.values())
    assert nbytes == pytest.approx(size * sum(array.size for array in tensors.values()), rel=0.02)
    assert nbytes == pytest.approx(StoredModel(Checkpoint(folder), dtype).check(), rel=0.02)


def test_a_model_too_large_is_refused_before_its_weights_are_opened(device, tmp_path):
    save(tmp_path, hidden_size=2**20, moe_intermediate_size=2**20, head_dim=16)
    with pytest.raises(MemoryError, match=rf"needs at least 24576.0 GiB but {device}.* has [\d.]+ GiB available"):
        pmo.load(tmp_path)


def test_the_dtype_counts_towards_the_memory(tmp_path, monkeypatch):
    size = (save(tmp_path, tensors=random_tensors(dtype="bfloat16")) / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_bytes", lambda: 1.25 * size)
    pmo.load(tmp_path)
    with pytest.raises(MemoryError):
        pmo.load(tmp_path, dtype="float32")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ernie4_5_moe", {"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type is "longrope" but must be one of'),
        ("ernie4_5_moe", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is null"),
        ("ernie4_5_moe", {"rope_parameters": {"alpha": 2}}, "rope_parameters.alpha is 2 but must be absent"),
        ("ernie4_5_moe", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ("ernie4_5_moe", {"rope_theta": 0}, "rope_theta is 0 but must be above 0"),
        ("ernie4_5_moe", {"rope_theta": 10**400}, "rope_theta is 10+ but must be a finite number"),
        ("ernie4_5_moe", {"vocab_size": 10**400}, r"vocab_size is 10+ but must be under 2\^63"),
        ("ernie4_5_moe", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ("ernie4_5_moe", {"compression_ratio": 2}, "compression_ratio is 2"),
        ("ernie4_5_moe", {"sliding_window": 8}, "sliding_window is 8"),
        ("ernie4_5_moe", {"use_qk_norm": True}, "use_qk_norm is true"),
        ("ernie4_5_moe", {"layer_types": ["sliding_attention"] * 2}, "layer_types is"),
        ("ernie4_5_moe", {"num_key_value_heads": 3}, "num_key_value_heads is 3 but must be a divisor"),
        ("ernie4_5_moe", {"head_dim": 15}, "would turn 15 of a head's 15 channels"),
        ("ernie4_5_moe", {"head_dim": 8}, r"q_proj.weight has shape \[64, 64\] but config.json implies \[32, 64\]"),
        ("ernie4_5_moe", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ("ernie4_5_moe", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config.0.rms_norm_eps is 1"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "for each of the 2 layers"),
        ("gpt_oss", {"attention_bias": False}, "_proj.bias is no part of the gpt-oss model"),
        ("qwen3_next", {"layer_types": ["chunked_attention"] * 2}, "full_attention or linear_attention"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("deepseek_v2", {"num_key_value_heads": 2}, "for latent attention"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(tmp_path, family, changes, message):
    with pytest.raises(ValueError, match=message):
        pmo.load(save(tmp_path, family, **changes))


def test_a_family_whose_blocks_alone_load_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"attention is not supported; MoE\.from_pretrained loads its MoE blocks"):
        pmo.load(save(tmp_path, "qwen3_next", model_type="flex_olmo"))


def test_dropout_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="attention_dropout is 0.1, which acts only in training"):
        pmo.load(save(tmp_path, attention_dropout=0.1))


@pytest.mark.parametrize("name", ["lm_head.bias", "model.layers.0.mlp.gate.weight", "model.layers.1.self_attn.sinks"])
def test_a_tensor_that_would_be_ignored_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} is no part of the ERNIE-4.5 model"):
        pmo.load(save(tmp_path, tensors=random_tensors() | {name: np.ones(VOCABULARY, np.float32)}))


def test_tensors_of_other_towers_and_later_tokens_are_left(tmp_path):
    names = "mtp.fc.weight", "model.mtp_emb_norm.0.weight", "model.layers.2.enorm.weight", "model.visual.norm.weight"
    tensors = random_tensors() | dict.fromkeys(names, np.ones(HIDDEN, np.float32))
    np.testing.assert_array_equal(logits(save(tmp_path / "more", tensors=tensors)), logits(save(tmp_path / "plain")))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int8"}, "dtype is 'int8'"), ({"k_order": "x"}, "k_order is 'x'"), ({"revision": "v1"}, "is a folder")],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmo.load(save(tmp_path), **options)
