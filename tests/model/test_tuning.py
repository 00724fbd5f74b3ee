"""Which tokens a fine-tuning learns, and its loss and gradient."""

from datetime import datetime

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.cli.models import open_model
from paddle_moe_ops.model.chat_template import Message
from paddle_moe_ops.model.tuning.examples import Encoder, Example, hold_out
from paddle_moe_ops.model.tuning.loss import mean_loss
from paddle_moe_ops.model.tuning.records import Record
from tests.model import small_models
from tests.support import text_models
from tests.support.tensors import relative_error
from tests.support.text_models import TEMPLATE

ROLES = ("system", "user", "assistant", "user", "assistant", "user")
CHAT = [Message(*pair) for pair in zip(ROLES, ("Be", "a</s>", "one", "b", "two", "c"), strict=True)]


def encoded(tmp_path, content, template=TEMPLATE, length=99):
    """Each example's learnt tokens, spelt out; and the lines that were cut."""
    stored, tokenizer = open_model(text_models.save_tokenizer(text_models.save_granite(tmp_path), template), None)
    encoder = Encoder(stored, tokenizer, length, datetime.now())
    (group,) = encoder.groups(tmp_path, [Record(7, content)])
    return [tokenizer.decode(example.ids[example.learnt].tolist()) for example in group], encoder.cut


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", ["one</s>two</s>"]),
        ("{{ eos_token }}", "{{ eos_token }}\n", ["one</s>two</s>"]),
        ("<|assistant|>{% endif", "<|assistant|><think>{% endif", ["one</s>two</s>"]),
        (
            "{{ message.content",
            "{{ '<think>' * (loop.last and message.role == 'assistant') + message.content",
            ["<think>one</s>", "<think>two</s>"],
        ),
    ],
    ids=["plain", "line ends", "opens reasoning", "rewrites earlier turns"],
)
def test_only_the_assistants_tokens_are_learnt(tmp_path, old, new, expected):
    assert encoded(tmp_path, CHAT, TEMPLATE.replace(old, new)) == (expected, [])


def test_a_template_whose_prompt_leads_elsewhere_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 7: the model's chat template does not write message 3 after its prompt"):
        encoded(tmp_path, CHAT, "{{ bos_token }}{{ add_generation_prompt }}" + TEMPLATE)


def test_a_long_chat_is_cut_and_a_long_text_is_not(tmp_path):
    assert encoded(tmp_path, CHAT, length=15) == (["on"], [7])
    assert encoded(tmp_path, "abcdefg", length=4) == (["abc", "def", "g</s>"], [])


def test_no_copy_of_a_held_out_example_is_trained_on():
    groups = [[Example(np.array([0, n % 20]), np.array([False, True]))] for n in range(60)]
    trained, held = ([example.ids[1] for example in examples] for examples in hold_out(groups, None))
    assert (len(trained), len(held)) == (54, 2)
    assert not {*trained} & {*held}


@pytest.mark.parametrize(("batch_size", "recomputing"), [(1, False), (2, True), (3, False)])
def test_batches_and_recompute_leave_the_gradient_alone(device, tmp_path, monkeypatch, family, batch_size, recomputing):
    monkeypatch.setattr("paddle_moe_ops.model.tuning.loss._LOGITS_AT_ONCE", 4 * small_models.VOCABULARY)
    model = small_models.with_trained_adapters(pmo.load(small_models.save(tmp_path, family)), 2, attention=True)
    factors = [factor for factor in model.parameters() if not factor.stop_gradient]
    examples = [Example(small_models.random_ids(n), np.arange(n) >= n // 2) for n in (9, 2, 12)]
    logits = paddle.concat([model(ids[None])[0, len(ids) // 2 - 1 : -1] for ids, _ in examples])
    targets = paddle.to_tensor(np.concatenate([ids[learnt] for ids, learnt in examples]))
    (loss := paddle.nn.functional.cross_entropy(logits, targets)).backward()
    expected = [factor.grad.numpy() for factor in factors]
    model.clear_gradients()
    assert mean_loss(model, examples, batch_size, True, recomputing) == pytest.approx(loss.item(), rel=1e-5)
    for factor, gradient in zip(factors, expected, strict=True):
        assert relative_error(factor.grad.numpy(), gradient) < 1e-4
