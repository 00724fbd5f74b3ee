"""Small checkpoints for tests, and ways to run the command and transformers."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import cli
from tests.support.tensors import rounded, to_numpy

pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.numpy")

HIDDEN, WIDTH, EXPERTS, LAYERS = 128, 192, 4, (1, 2, 3)  # the width is an odd number of groups
ERNIE = {
    "model_type": "ernie4_5_moe",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "moe_num_experts": EXPERTS,
    "moe_k": 2,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 1,
    "num_hidden_layers": 4,
    "torch_dtype": "bfloat16",
}
INDEX = "model.safetensors.index.json"
ORACLE = Path(__file__).with_name("transformers_oracle.py")


def ernie_tensors(seed=0):
    """In Paddle's layout."""
    shapes = {"ernie.embed_tokens.weight": (32, HIDDEN), "ernie.layers.0.mlp.down_proj.weight": (32, HIDDEN)}
    for layer in LAYERS:
        block = f"ernie.layers.{layer}.mlp"
        shapes[f"{block}.gate.weight"] = (HIDDEN, EXPERTS)
        shapes[f"{block}.moe_statics.e_score_correction_bias"] = (1, EXPERTS)
        for expert in (*(f"experts.{e}" for e in range(EXPERTS)), "shared_experts"):
            shapes[f"{block}.{expert}.up_gate_proj.weight"] = (HIDDEN, 2 * WIDTH)
            shapes[f"{block}.{expert}.down_proj.weight"] = (WIDTH, HIDDEN)
    generator = np.random.default_rng(seed)
    return {
        name: rounded(0.1 * generator.standard_normal(shape), "float32" if "bias" in name else "bfloat16")
        for name, shape in shapes.items()
    }


def stacked(tensors, layer, projection):
    return np.stack([tensors[f"ernie.layers.{layer}.mlp.experts.{e}.{projection}.weight"] for e in range(EXPERTS)])


def save(folder, tensors=None, config=ERNIE, sharded=True):
    """If sharded, layer n is in `part-n.safetensors`."""
    tensors = ernie_tensors() if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = {name: f"part-{name.split('.')[2]}.safetensors" if sharded else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        part = {name: np.ascontiguousarray(array) for name, array in tensors.items() if files[name] == file}
        safetensors.save_file(part, folder / file)
    if sharded:
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def load(folder):
    files = map(safetensors.load_file, folder.glob("*.safetensors"))
    return {name: array for file in files for name, array in file.items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weight_bytes(weight):
    return to_numpy(weight.data if isinstance(weight, pmo.QuantizedWeight) else weight).tobytes()


def command(*arguments):
    return cli.main([str(argument) for argument in arguments])


def failure(capsys, *arguments):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert command(*arguments) == 1
    output = capsys.readouterr()
    assert not output.out
    (line,) = output.err.splitlines()
    return line


def run_transformers(folder, *arguments, script=ORACLE):
    """In another folder, because transformers imports a package that is also called `kernels`."""
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs the transformers extra")
    done = subprocess.run([sys.executable, script, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def formats_in(folder):
    weights = (pmo.nn.MoE.from_pretrained(folder, layer).expert_weights() for layer in LAYERS)
    return [[getattr(weight, "format", None) for weight in pair] for pair in weights]


def calibration_states(seed=0):
    """A few directions dominate, as in a real model."""
    generator = np.random.default_rng(seed)
    spread = generator.standard_normal((HIDDEN, HIDDEN)) / np.arange(1, HIDDEN + 1)[:, None]
    return {
        f"layers.{layer}": rounded(generator.standard_normal((300, HIDDEN)) @ spread, "float16") for layer in LAYERS
    }
