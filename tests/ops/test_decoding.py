"""The steps between a whole model's products, against float64."""

import numpy as np
import paddle
import pytest

from paddle_moe_ops.ops.decoding import add_scaled, attention_step, rms_norm
from tests.support.processes import run_with
from tests.support.tensors import FLOATS, assert_same_bits, relative_error, rounded, to_numpy, to_tensor

WIDTHS = (2, 16, 70)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm(device, width, dtype, frozen):
    x, weight = normal(2, 3, width).astype(np.float64), normal(width)
    y = rms_norm(to_tensor(np.float32(x)), to_tensor(weight, stop_gradient=frozen), 0.25, dtype)
    assert (y.stop_gradient, to_numpy(y).dtype.name) == (frozen, dtype)
    expected = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.25) * weight
    assert relative_error(to_numpy(y), expected) < {"float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}[dtype]


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_add_scaled(device, width, dtype, frozen):
    x, update = normal(3, width), rounded(normal(3, width, seed=1), dtype)
    y = add_scaled(to_tensor(x), to_tensor(update, stop_gradient=frozen), 0.22)
    assert y.stop_gradient == frozen
    assert_same_bits(to_numpy(y), x + update.astype(np.float32) * np.float32(0.22))


def step_inputs(width, has_sinks=True):
    tables = normal(1, width), normal(1, width, seed=1), np.arange(width, dtype=np.int32)[::-1]
    held = normal(2, 2, 9, width), normal(2, 2, 9, width, seed=1)
    return [normal(2, 1, 10 * width) / 2, *tables, *held, normal(6) if has_sinks else None]


def run_step(arrays, seen):
    qkv, *tables, keys, values, sinks = map(to_tensor, arrays)
    return [to_numpy(tensor) for tensor in (attention_step(qkv, tables, keys, values, sinks, seen), keys, values)]


@pytest.mark.parametrize("seen", [range(1), range(9), range(3, 7)])
@pytest.mark.parametrize("has_sinks", [True, False])
@pytest.mark.parametrize("width", WIDTHS)
def test_attention_step(width, has_sinks, seen):
    qkv, cosines, sines, partners, keys, values, sinks = arrays = step_inputs(width, has_sinks)
    results = run_step(arrays, seen)
    heads = qkv.reshape(2, 10, width).astype(np.float64)
    turned = heads * cosines + heads[..., partners] * sines
    keys[:, :, seen[-1]], values[:, :, seen[-1]] = turned[:, 6:8], heads[:, 8:]
    weights = np.exp(np.einsum("bhd,bhsd->bhs", turned[:, :6], keys[:, :, seen].repeat(3, 1)))
    weights /= weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None] if has_sinks else 0)
    y = np.einsum("bhs,bhsd->bhd", weights, values[:, :, seen].repeat(3, 1)).reshape(2, 1, -1)
    for found, expected in zip(results, (y, keys, values), strict=True):
        assert relative_error(found, expected) < 1e-5


def check_every_step():
    paddle.set_device("cpu")
    for dtype in FLOATS:
        test_rms_norm("cpu", 70, dtype, True)
        test_add_scaled("cpu", 70, dtype, True)
    test_attention_step(70, True, range(3, 7))


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_other_instruction_sets(isa):
    run_with(check_every_step, isa=isa, num_threads=3)


@pytest.mark.parametrize(
    ("place", "array", "seen", "message"),
    [
        (0, normal(2, 1, 9 * 16), range(1), "a whole number of query heads"),
        (1, normal(1, 8), range(1), r"cosines has shape \[1, 8\]"),
        (3, np.full(16, 16, np.int32), range(1), "partners must be channels"),
        (5, normal(2, 2, 8, 16), range(1), "values has shape"),
        (6, np.zeros(6), range(1), "sinks is float64"),
        (6, None, range(10), "slots 0 to 9 are not among the 9"),
        (6, None, range(-1, 2), "slots -1 to 1"),
    ],
)
def test_a_bad_step_is_refused(place, array, seen, message):
    arrays = step_inputs(16)
    arrays[place] = array
    with pytest.raises(ValueError, match=message):
        run_step(arrays, seen)


def test_shapes_that_differ_are_refused():
    with pytest.raises(ValueError, match=r"weight has shape \[3\] but must have shape \[4\]"):
        rms_norm(to_tensor(normal(2, 4)), to_tensor(normal(3)), 1e-6)
    with pytest.raises(ValueError, match=r"update has shape \[4\] but must have shape \[2, 4\]"):
        add_scaled(to_tensor(normal(2, 4)), to_tensor(normal(4)), 1)
