"""What the tests of pmo.patch share. They run against the real PaddleFormers: see `make test-paddleformers`."""

import importlib.metadata
from contextlib import contextmanager

import numpy as np
import paddle
import pytest

from paddle_moe_ops.ops import fused_call
from tests.support.tensors import assert_same_bits, to_numpy

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32,
    "_attn_implementation": "eager",
}


def require_paddleformers(version):
    if [found.version for found in importlib.metadata.distributions(name="paddleformers")][:1] != [version]:
        pytest.skip(f"needs paddleformers {version}", allow_module_level=True)


def seeded(layer, seed=0):
    generator = np.random.default_rng(seed)
    for weight in layer.parameters():
        weight.set_value(np.float32(generator.normal(0, 0.15, weight.shape) + (weight.ndim == 1)))
    return layer


def text():
    return paddle.to_tensor(np.random.default_rng(0).integers(0, SIZES["vocab_size"], (2, 9)))


def logits_of(model):
    outputs = model(input_ids=text())
    return outputs if isinstance(outputs, paddle.Tensor) else outputs[0]


def state_of(layer):
    return {name: to_numpy(tensor).copy() for name, tensor in layer.state_dict().items()}


def assert_same_state(layer, expected):
    actual = state_of(layer)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_same_bits(actual[name], array)


def step(layer, run=logits_of):
    """One step of gradient descent. Returns the result and each tensor's change, by the original keys."""
    before, optimizer = state_of(layer), paddle.optimizer.SGD(1.0, layer.parameters())
    y = run(layer)
    (y * paddle.arange(y.size, dtype="float32").cos().reshape(y.shape)).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    return {"y": to_numpy(y)} | {name: array - before[name] for name, array in state_of(layer).items()}


def seeded_adapters(layer):
    """Each gets values by its key, so that a patched model's are an unpatched one's."""
    for key, weight in layer.state_dict().items():
        if "lora_" in key:
            values = np.random.default_rng(list(key.encode())).normal(0, 0.15, weight.shape)
            weight.set_value(paddle.to_tensor(np.float32(values)).astype(weight.dtype))
    return layer


@contextmanager
def fused_ops():
    """The names of those that run meanwhile."""
    names, run = [], fused_call._run
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(fused_call, "_run", lambda op, *rest: names.append(op.name) or run(op, *rest))
        yield names
