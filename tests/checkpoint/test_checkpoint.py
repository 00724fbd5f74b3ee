"""MoE.from_pretrained on files as people save them, and on FastDeploy's 2-bit checkpoint."""

import codecs
import itertools
import json
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import formats, reference
from paddle_moe_ops._paddle import host
from tests.support import checkpoints
from tests.support.checkpoints import ERNIE, EXPERTS, HIDDEN, INDEX, WIDTH, ernie_tensors, save, stacked
from tests.support.moe_cases import FORMATS
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor
from tests.support.weights import random_packed

load = pmo.nn.MoE.from_pretrained
X = np.random.default_rng(1).standard_normal((9, HIDDEN), np.float32)


def assert_holds_layer_2(layer):
    tensors, block = ernie_tensors(), "ernie.layers.2.mlp"
    expected = {
        "w1": stacked(tensors, 2, "up_gate_proj"),
        "w2": stacked(tensors, 2, "down_proj"),
        "router.weight": tensors[f"{block}.gate.weight"],
        "selection_bias": tensors[f"{block}.moe_statics.e_score_correction_bias"][0],
        "shared.w1": tensors[f"{block}.shared_experts.up_gate_proj.weight"],
        "shared.w2": tensors[f"{block}.shared_experts.down_proj.weight"],
    }
    assert set(layer.state_dict()) == set(expected)
    for key, tensor in layer.state_dict().items():
        assert_same_bits(to_numpy(tensor), expected[key])


@pytest.mark.parametrize("sharded", [False, True])
def test_the_checkpoints_own_dtype_on_the_current_device(device, tmp_path, sharded):
    layer = load(str(save(tmp_path, sharded=sharded)), layer=2)
    assert_holds_layer_2(layer)
    assert {tensor.place.is_gpu_place() for tensor in layer.state_dict().values()} == {device == "gpu"}


def test_the_layer_owns_its_memory_and_trains(device, tmp_path):
    layer = load(save(tmp_path / "model"), 2, dtype="float32")
    shutil.rmtree(tmp_path / "model")
    optimizer = paddle.optimizer.SGD(1e-3, parameters=layer.parameters())
    before = [to_numpy(parameter) for parameter in layer.parameters()]
    layer(to_tensor(X)).backward()
    optimizer.step()
    assert len(before) == 5
    assert all((to_numpy(new) != old).any() for new, old in zip(layer.parameters(), before, strict=True))


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("mark, encoding", [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-8"), (b"", "utf-16")])
def test_json_from_windows(tmp_path, name, mark, encoding):
    path = save(tmp_path) / name
    path.write_bytes(mark + json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode(encoding))
    assert_holds_layer_2(load(tmp_path, 2))


def test_bfloat16_saved_by_paddle_as_uint16(tmp_path):
    tensors = {name: a.view(np.uint16) if a.dtype == ml_dtypes.bfloat16 else a for name, a in ernie_tensors().items()}
    assert_holds_layer_2(load(save(tmp_path, tensors), 2))


def test_a_model_saved_without_its_head(tmp_path):
    tensors = {name.removeprefix("ernie."): array for name, array in ernie_tensors().items()}
    assert_holds_layer_2(load(save(tmp_path, tensors, sharded=False), 2))


def test_paddleformers_count_of_tokens_is_passed_over(tmp_path):
    counts = {"ernie.layers.2.mlp.moe_statics.expert_usage": np.ones((1, EXPERTS), np.int64)}
    assert_holds_layer_2(load(save(tmp_path, ernie_tensors() | counts), 2))


@pytest.mark.parametrize(
    "stored, dtype, expected",
    [
        ("float32", None, "float32"),
        ("float16", None, "float32"),
        ("bfloat16", "float16", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_the_router_is_never_rounded(tmp_path, stored, dtype, expected):
    router = rounded(X[:EXPERTS].T * 1e-3, stored)
    layer = load(save(tmp_path, ernie_tensors() | {"ernie.layers.2.mlp.gate.weight": router}), 2, dtype=dtype)
    assert_same_bits(to_numpy(layer.router.weight), rounded(router, expected))


def test_a_float32_router_over_bfloat16_experts_outlasts_a_cast(tmp_path):
    save(tmp_path, ernie_tensors() | {"ernie.layers.2.mlp.gate.weight": X[:EXPERTS].T})
    layer = load(tmp_path, 2, dtype="float32")
    layer.to(dtype="bfloat16")
    assert_same_bits(to_numpy(layer.router.weight), X[:EXPERTS].T)


def test_only_the_layers_shard_is_needed(tmp_path):
    for path in save(tmp_path).glob("part-[!2]*"):
        path.unlink()
    assert_holds_layer_2(load(tmp_path, 2))


def test_a_hub_name_fetches_only_what_the_layer_needs(tmp_path, monkeypatch):
    remote, cache, revisions = save(tmp_path / "remote"), tmp_path / "models--someone--tiny", []
    snapshot = cache / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir()

    def snapshot_download(name, revision, allow_patterns, local_files_only):
        assert name == "someone/tiny"
        revisions.append(revision)
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            if not (snapshot / path.name).exists():
                shutil.copy(path, cache / "blobs" / f"blob-{path.name}")
                (snapshot / path.name).symlink_to(f"../../blobs/blob-{path.name}")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert_holds_layer_2(load("someone/tiny", 2))
    assert {path.name for path in snapshot.iterdir()} == {"config.json", INDEX, "part-2.safetensors"}
    assert revisions == [None, "abc123"]
    assert_holds_layer_2(load(snapshot, 2))

    (snapshot / "part-2.safetensors").unlink()
    assert_holds_layer_2(load("someone/tiny", 2, revision="v1"))
    assert revisions[2:] == ["v1", "abc123"]  # a tag can move between two files


def test_a_revision_that_cannot_be_had(tmp_path, monkeypatch):
    def snapshot_download(*arguments, **keywords):
        raise OSError("404 Client Error.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pytest.raises(ValueError, match=r"the hub did not give config.json \(404 Client Error.\) at revision v9"):
        load("someone/tiny", 2, revision="v9")
    with pytest.raises(ValueError, match="is a folder, but revision is 'v1', which needs a name on the hub"):
        load(save(tmp_path), 2, revision="v1")
    for revision in (3, ""):
        with pytest.raises(TypeError, match=f"revision is {revision!r} but must be a commit's hash"):
            load("someone/tiny", 2, revision=revision)


def random_levels(name, shape, **options):
    return pmo.QuantizedWeight.from_packed(name, **random_packed(name, shape, dtype="bfloat16", **options))


def fastdeploy(folder, k_order):
    """Layer 1 is wint4 and layer 2 is wint2. Returns their w1 and w2."""
    suffixes = {"qweight": "quant_weight", "local_scale": "weight_scale", "super_scale": "super_scales"}
    suffixes["scale"] = "weight_scale"
    tensors, weights = ernie_tensors(), {1: [], 2: []}
    for layer, projection in itertools.product(weights, ("up_gate_proj", "down_proj")):
        values = stacked(tensors, layer, projection)
        weight = pmo.quantize(values, "wint2", k_order=k_order) if layer == 2 else random_levels("wint4", values.shape)
        weights[layer].append(weight)
        packed = {name: to_numpy(tensor) for name, tensor in weight.to_packed().items() if name != "k_order"}
        if (layer, projection) == (1, "down_proj"):  # the same bytes go by either shape
            packed["qweight"] = packed["qweight"].reshape(EXPERTS, WIDTH, HIDDEN // 2)
        for expert in range(EXPERTS):
            stem = f"ernie.layers.{layer}.mlp.experts.{expert}.{projection}"
            del tensors[f"{stem}.weight"]
            for name, array in packed.items():
                signed = array.view(np.int8) if array.dtype == np.uint8 else array
                tensors[f"{stem}.{suffixes.get(name, name)}"] = signed[expert]
    ranges = {
        "moe_w4_quant_config": {"quant_type": "wint4", "quant_start_layer": 0, "quant_end_layer": 1},
        "moe_w2_quant_config": {"quant_type": "wint2", "quant_start_layer": 2, "quant_end_layer": 2},
    }
    section = {"quantization": "wint2", "moe_quant_type": "w4w2", "moe_quant_config": ranges}
    tensors = {name: array for name, array in tensors.items() if "shared" not in name}
    save(folder, tensors, ERNIE | {"moe_num_shared_experts": 0, "is_quantized": True, "quantization_config": section})
    return weights


@pytest.mark.parametrize("k_order", ["natural", "permuted"])
def test_fastdeploys_two_bit_checkpoint(device, tmp_path, k_order):
    w1, w2 = (to_numpy(weight.dequantize()) for weight in fastdeploy(tmp_path, k_order)[2])
    layer, tensors, x = load(tmp_path, 2, k_order=k_order), ernie_tensors(), rounded(X, "bfloat16")
    logits = x.astype(np.float64) @ tensors["ernie.layers.2.mlp.gate.weight"].astype(np.float64)
    routing = reference.route(logits, 2, bias=tensors["ernie.layers.2.mlp.moe_statics.e_score_correction_bias"][0])
    assert relative_error(to_numpy(layer(to_tensor(x))), reference.fused_moe(x, w1, w2, *routing)) < 1e-2
    assert [weight.format for weight in layer.expert_weights()] == ["wint2", "wint2"]


def test_fastdeploys_four_bit_layers(device, tmp_path):
    expected = fastdeploy(tmp_path, "permuted")[1]
    for k_order in (None, "permuted"):
        for found, weight in zip(load(tmp_path, 1, k_order=k_order).expert_weights(), expected, strict=True):
            assert found.format == "wint4"
            assert_same_bits(to_numpy(found.dequantize()), to_numpy(weight.dequantize()))


def test_fastdeploys_row_order_must_be_stated(tmp_path):
    fastdeploy(tmp_path, "natural")
    with pytest.raises(ValueError, match=r"config.json: does not state the row order.*set k_order"):
        load(tmp_path, 2)
    with pytest.raises(ValueError, match=r"k_order is 'sideways' but must be one of natural, permuted"):
        load(tmp_path, 2, k_order="sideways")


@pytest.mark.parametrize("channels", [range(64), range(64, 192), range(128, 192)])
@pytest.mark.parametrize("format, k_order", [*((format, "natural") for format in FORMATS), ("wint2", "permuted")])
@pytest.mark.slow
def test_a_share_of_quantised_experts(tmp_path, format, k_order, channels):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import Share, StoredLayer

    options = ("--format=keep", f"--rule=2={format}", f"--k-order={k_order}")
    assert checkpoints.command("quantize", save(tmp_path / "source"), tmp_path / "out", *options) == 0
    w1, w2 = (to_numpy(weight.dequantize())[[2, 0]] for weight in load(tmp_path / "out", 2).expert_weights())
    stored, run = StoredLayer(Checkpoint(tmp_path / "out"), 2), np.array(channels)
    for name, expected in (("w1", w1[..., np.r_[run, run + WIDTH]]), ("w2", w2[:, run])):
        part = stored.read_experts(name, "bfloat16", share=Share([2, 0], channels))
        np.testing.assert_array_equal(to_numpy(part.dequantize()), expected)
    with pytest.raises(ValueError, match="only at multiples of 64"):
        stored.read_experts("w2", "bfloat16", share=Share(channels=range(32, 96)))


@pytest.mark.parametrize("rows", [range(128), range(128, 320)])
@pytest.mark.parametrize(
    "format, group_size",
    [*itertools.product(("wint4", "wint8"), (None, 64, 128)), ("w8a8", None), ("fp8", None)],
)
def test_cutting_four_and_eight_bit_experts(format, group_size, rows):
    weight = random_levels(format, (1, 320, 48), group_size=group_size)
    packed = {name: host.as_array(tensor)[0] for name, tensor in weight.to_packed().items()}
    part = formats.FORMATS[format].cut(packed, rows, [range(8, 16), range(32, 48)])
    found = pmo.QuantizedWeight.from_packed(format, **{name: array[None] for name, array in part.items()})
    assert_same_bits(to_numpy(found.dequantize()), to_numpy(weight.dequantize())[:, rows][..., np.r_[8:16, 32:48]])
