"""Files written by each release still load and give the results that they gave then. Never regenerate them."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.moe_cases import TOLERANCE
from tests.support.tensors import relative_error, to_numpy, to_tensor

RELEASES = Path(__file__).parent / "data/released"
LAYERS = pytest.mark.parametrize(
    "folder",
    [state.parent for state in sorted(RELEASES.glob("*/*/state.pdparams"))],
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)


BLOCK = {"scoring": "sigmoid", "shared_intermediate_size": 64}
BLOCK |= dict.fromkeys(("selection_bias", "router_bias", "expert_bias", "shared_gate"), True)


def new_layer(name):
    if name == "block":
        return pmo.nn.MoE(64, 64, 2, 2, **BLOCK).add_lora(4, 2)
    return pmo.nn.MoE(64, 64, 2, 2, gated=name != "plain")


def check(model, release, name):
    results = np.load(release / "results.npz")
    assert relative_error(to_numpy(model(to_tensor(results["x"]))), results[name]) <= TOLERANCE["float32"]


@LAYERS
def test_state_dicts(folder):
    layer = new_layer(folder.name)
    missing, unexpected = layer.set_state_dict(paddle.load(str(folder / "state.pdparams")))
    assert (missing, unexpected) == ([], [])
    check(layer, folder.parent, folder.name)


@pytest.mark.skipif(PADDLE_2, reason="these graphs are in Paddle 3's format")
@LAYERS
def test_exported_graphs(folder):
    check(paddle.jit.load(str(folder / "model")), folder.parent, folder.name)


@pytest.mark.parametrize("layer", [1, 2, 3])
@pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def test_converted_checkpoints(release, layer):
    check(pmo.nn.MoE.from_pretrained(release / "checkpoint", layer=layer, dtype="float32"), release, f"layer {layer}")


@pytest.mark.parametrize("adapter", sorted(RELEASES.glob("*/adapter")), ids=lambda folder: folder.parent.name)
def test_converted_models_with_their_adapters(adapter):
    results = np.load(adapter.with_name("results.npz"))
    model = pmo.load(adapter.with_name("model"), dtype="float32", adapter=adapter)
    assert relative_error(to_numpy(model(results["ids"])), results["logits"]) <= TOLERANCE["float32"]
