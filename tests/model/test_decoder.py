"""Calling a model: devices, dtypes, batches, the cache, graphs and bad input."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.model.small_models import CONTEXT, VOCABULARY, random_ids, random_tensors, save
from tests.support.tensors import relative_error, to_numpy, to_tensor


def logits_and_gradient(model, ids):
    logits = model(ids)
    (logits * logits).mean().backward()
    return to_numpy(logits), to_numpy(model.layers[0].attention_norm.weight.grad)


def assert_agrees_with_float32_on_the_cpu(model, folder, tolerance):
    ids, cache = random_ids(2, 70), model.new_cache()
    logits, gradient = logits_and_gradient(model, ids)
    cached = np.hstack([to_numpy(model(part, cache)) for part in np.split(ids, [20, 21, 22, 69], axis=1)])
    paddle.set_device("cpu")
    expected = logits_and_gradient(pmo.load(folder, dtype="float32"), ids)
    for found, wanted in zip((logits, gradient, cached), (*expected, expected[0]), strict=True):
        assert found.dtype == np.float32
        assert relative_error(found, wanted) < tolerance


def test_each_device_agrees_with_the_cpu(device, tmp_path, family):
    # Every expert is chosen, so that rounding cannot change the choice.
    model = pmo.load(save(tmp_path, family, num_experts_per_tok=4))
    assert all(device in str(tensor.place) for tensor in model.state_dict().values())
    assert_agrees_with_float32_on_the_cpu(model, tmp_path, 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("bfloat16", 3e-2)])
def test_16_bits_agree_with_float32(tmp_path, family, dtype, tolerance):
    model = pmo.load(save(tmp_path, family, random_tensors(family, dtype), num_experts_per_tok=4))
    assert_agrees_with_float32_on_the_cpu(model, tmp_path, tolerance)


def test_generation_on_each_device_takes_the_cpus_likeliest_tokens(device, tmp_path, family):
    folder, prompts = save(tmp_path, family), random_ids(2, 6)
    new = to_numpy(pmo.load(folder).generate(to_tensor(prompts), 5))
    paddle.set_device("cpu")
    logits = to_numpy(pmo.load(folder)(np.hstack([prompts, new])))
    np.testing.assert_array_equal(new, logits[:, 5:-1].argmax(-1))


def test_a_row_depends_on_neither_other_rows_nor_padding_after_it(tmp_path, family):
    model, ids = pmo.load(save(tmp_path, family)), random_ids(3, 12)
    assert relative_error(to_numpy(model(ids[1:2, :7])), to_numpy(model(ids))[1:2, :7]) < 1e-5


def test_a_sliding_window_keeps_the_cache_small(tmp_path):
    model = pmo.load(save(tmp_path, "gpt_oss"))
    cache = model.new_cache()
    for part in np.split(random_ids(1, 300), 30, axis=1):
        model(part, cache)
    sliding, full = (cache.states[layer.attention][0].shape[2] for layer in model.layers)
    assert sliding < 50
    assert 300 <= full < 350


def test_an_optimiser_lowers_the_loss(model):
    ids, optimizer, losses = to_tensor(random_ids(2, 9)), paddle.optimizer.SGD(0.1, model.parameters()), []
    model.train()
    for _ in range(4):
        loss = paddle.nn.functional.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.9 * losses[0]


def test_an_export_takes_any_batch_and_length(tmp_path, family):
    model = pmo.load(save(tmp_path, family, random_tensors(family, "bfloat16"), num_experts_per_tok=4))
    inputs = random_ids(1, 1), random_ids(3, 70)
    expected = [to_numpy(model(ids)) for ids in inputs]
    paddle.jit.save(model, str(tmp_path / "graph/model"), [paddle.static.InputSpec([None, None], "int64")])
    exported = paddle.jit.load(str(tmp_path / "graph/model"))
    for ids, wanted in zip(inputs, expected, strict=True):
        assert relative_error(to_numpy(exported(to_tensor(ids))), wanted) < 1e-3
    np.testing.assert_array_equal(to_numpy(model(ids)), wanted)


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_gives_the_same_logits_and_gradients(tmp_path, family, full_graph):
    folder, ids = save(tmp_path, family), to_tensor(random_ids(2, 9))
    traced = paddle.jit.to_static(pmo.load(folder), full_graph=full_graph)
    traced.train()  # Paddle's graphs have no gradients in evaluation mode
    for found, wanted in zip(logits_and_gradient(traced, ids), logits_and_gradient(pmo.load(folder), ids), strict=True):
        assert relative_error(found, wanted) < 1e-5


def test_the_state_goes_through_a_file(tmp_path, model):
    other = pmo.load(save(tmp_path / "other", tensors={name: -array for name, array in random_tensors().items()}))
    paddle.save(model.state_dict(), str(tmp_path / "state.pdparams"))
    other.set_state_dict(paddle.load(str(tmp_path / "state.pdparams")))
    np.testing.assert_array_equal(to_numpy(other(random_ids(1, 5))), to_numpy(model(random_ids(1, 5))))


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([[1, VOCABULARY]], ValueError, "holds 40 but ids must be from 0 to 39"),
        ([[-1]], ValueError, "holds -1"),
        ([[0] * (CONTEXT + 1)], ValueError, "has 401 tokens but the model's context holds 400"),
        ([[]], ValueError, r"has shape \[1, 0\]"),
        ([[[1]]], ValueError, r"has shape \[1, 1, 1\]"),
        ([[1], [1, 2]], ValueError, "differ in length"),
        ([[1.0]], TypeError, "is float64 but must be integers"),
        ("Hello", TypeError, "is text"),
    ],
)
def test_bad_ids_are_refused_at_once(model, ids, error, message):
    for call in (model, lambda ids: model.stream(ids, 1)):
        with pytest.raises(error, match=message):
            call(ids)


def test_a_cache_refuses_what_would_give_wrong_results(model):
    cache = model.new_cache()
    model(random_ids(1, CONTEXT - 1), cache)
    with pytest.raises(ValueError, match="has 401 tokens"):
        model([[1, 2]], cache)
    with pytest.raises(ValueError, match="has 2 rows but the cache holds 1"):
        model([[1], [2]], cache)
    with pytest.raises(TypeError, match="there is no mask"):
        model([[1]], paddle.ones([1, 1]))
    block, model.layers[1].mlp = model.layers[1].mlp, paddle.nn.Layer()
    with pytest.raises(NotImplementedError):
        model([[1]], cache)
    model.layers[1].mlp = block
    with pytest.raises(ValueError, match="a call failed while filling it"):
        model([[1]], cache)


def test_a_cache_serves_one_model(tmp_path, model):
    cache = model.new_cache()
    model([[1]], cache)
    with pytest.raises(ValueError, match="another model"):
        pmo.load(save(tmp_path / "other"))([[1]], cache)
