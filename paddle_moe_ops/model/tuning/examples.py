"""Turns records into tokens, marks those that are to be learnt, and holds some examples out."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_moe_ops.model.chat_template import ChatTemplate, Message, find_chat_template
from paddle_moe_ops.model.description import read_end_tokens
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.model.tokenizer import Tokenizer
from paddle_moe_ops.model.tuning.records import Record

MOST_HELD_OUT = 100  # by default; more would cost time and tell little more


class Example(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray  # whether each token counts in the loss. The first never does, and the last always

    def as_bytes(self) -> bytes:
        return np.where(self.learnt, ~self.ids, self.ids).tobytes()


Group = list[Example]  # those of one record, or one window of plain text; it is held out whole or not at all


class Encoder:
    """`cut` gathers the lines of the chats that were longer than `length`. Some templates tell the date, `now`."""

    def __init__(self, model: StoredModel, tokenizer: Tokenizer, length: int, now: datetime) -> None:
        self._model, self._tokenizer, self._length, self._now = model, tokenizer, length, now
        self._ends = [token for token in (tokenizer.end, *read_end_tokens(model.checkpoint)) if token is not None]
        self.cut: list[int] = []

    def groups(self, path: Path, records: Sequence[Record]) -> list[Group]:
        groups: list[Group] = []
        for line, content in tqdm(records, "tokenising", unit="record", leave=False, delay=2):
            try:
                examples = self._text(content, bool(line)) if isinstance(content, str) else self._chat(content, line)
                if not examples:
                    raise ValueError("has fewer than two tokens, so there is none to predict")
                if (highest := max(example.ids.max() for example in examples)) >= self._model.vocab_size:
                    raise ValueError(f"has the token {highest}, but the model has only {self._model.vocab_size}")
            except ValueError as error:
                raise ValueError(f"{path}{f', line {line}' if line else ''}: {error}") from None
            groups += [examples] if line else [[example] for example in examples]
        return groups

    @cached_property
    def _template(self) -> ChatTemplate:
        if (template := find_chat_template(self._model.checkpoint.source, self._tokenizer)) is None:
            raise ValueError('is a chat, but the model has no chat template; give it as "text"')
        return template

    def _text(self, text: str, ends: bool) -> Group:
        ids = self._tokenizer.encode(text) + (self._ends[:1] if ends else [])
        windows = (window for window in self._tokenizer.windows(ids, self._length) if len(window) > 1)
        return [Example(np.array(window, np.int32), np.arange(len(window)) > 0) for window in windows]

    def _chat(self, messages: list[Message], line: int) -> Group:
        examples: Group = []
        turns = list(self._turns(messages))
        if turns[0][1] >= self._length:
            raise ValueError(f"has {turns[0][1]} tokens before its first answer, but --max-length is {self._length}")
        if any(len(ids) > self._length for ids, _ in turns):
            self.cut.append(line)
        for ids, start in turns:
            if start >= self._length:
                continue
            example = Example(ids[: self._length], np.arange(min(len(ids), self._length)) >= start)
            # A template that rewrites earlier turns, as to drop their reasoning, needs an example for each answer.
            if examples and _shared(examples[-1].ids, example.ids) == len(examples[-1].ids):
                earlier = examples.pop().learnt
                example.learnt[: len(earlier)] |= earlier
            examples.append(example)
        return examples

    def _turns(self, messages: list[Message]) -> Iterator[tuple[np.ndarray, int]]:
        """For each answer, the chat's tokens up to its end, and where the model would begin to write."""
        for place in (place for place, message in enumerate(messages) if message.role == "assistant"):
            prompt, ids = self._encode(messages[:place]), self._encode(messages[: place + 1])
            start = _shared(prompt, ids)  # a prompt's last tokens may merge with the answer, or open its reasoning
            if start < len(prompt):
                question = messages[place - 1]
                longer = [*messages[: place - 1], question._replace(content=f"{question.content} x")]
                if start < _shared(prompt, self._encode(longer)):
                    start = 0
            if not 0 < start < len(ids):
                raise ValueError(f"the model's chat template does not write message {place + 1} after its prompt")
            yield ids[: _end_of_turn(ids, start, self._ends)], start

    def _encode(self, messages: list[Message]) -> np.ndarray:
        return np.array(self._template.encode(messages, self._now), np.int32)


def hold_out(groups: Sequence[Group], count: int | None) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those of `count` groups. No copy of a held-out group is trained on."""
    keys = [tuple(example.as_bytes() for example in group) for group in groups]
    distinct = dict(zip(keys, groups, strict=True))
    if count is None:
        count = min(max(len(distinct) // 10, 1), MOST_HELD_OUT, len(distinct) - 1)
    elif count >= len(distinct):
        raise ValueError(f"--held-out is {count}, which leaves none of {len(distinct)} different examples to train on")
    in_order = list(distinct)  # the choice takes no seed, so that runs can be compared
    held = dict.fromkeys(in_order[place] for place in np.random.default_rng(0).permutation(len(in_order))[:count])
    trained = [example for key, group in zip(keys, groups, strict=True) if key not in held for example in group]
    return trained, [example for key in held for example in distinct[key]]


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    """The length of their common start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _end_of_turn(ids: np.ndarray, start: int, ends: Collection[int]) -> int:
    """What follows the answer's end token, such as a line end, is the template's and not the assistant's."""
    return next((place + 1 for place in range(start, len(ids)) if ids[place] in ends), len(ids))
