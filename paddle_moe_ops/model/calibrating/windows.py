"""The tokens that calibration reads: windows from all over a user's text, or of the built-in one in texts/."""

import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from paddle_moe_ops.model.chat_template import ChatTemplate, Message
from paddle_moe_ops.model.text_file import read_text
from paddle_moe_ops.model.tokenizer import Tokenizer

TEXTS = Path(__file__).with_name("texts")
_CHATS = TEXTS / "chat.txt"
_DATE = datetime(2025, 1, 1)  # for templates that tell it: tomorrow's run must give today's bytes
_PASSAGE = 2**16  # characters that are tokenised together
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def text_windows(text: str, tokenizer: Tokenizer, tokens: int, window: int) -> list[list[int]]:
    """Of a long text only some passages are tokenised: about one for each window."""
    firsts = range(0, len(text), _PASSAGE)
    passages: list[list[int]] = []
    for number in _evenly(len(firsts)):
        if len(passages) * window >= tokens and sum(map(len, passages)) >= tokens:
            break
        passages.append(tokenizer.encode(text[firsts[number] : firsts[number] + _PASSAGE]))
    return _sample([ids for passage in passages for ids in tokenizer.windows(passage, window)], tokens)


def built_in_windows(tokenizer: Tokenizer, template: ChatTemplate | None, tokens: int, window: int) -> list[list[int]]:
    """Chats take the form that the model's template gives them."""
    windows = []
    for path in sorted(TEXTS.glob("*.txt")):
        if path == _CHATS and template:
            chats = [template.encode(messages, _DATE) for messages in _chats(read_text(path))]
            windows += [chat[first : first + window] for chat in chats for first in range(0, len(chat), window)]
        else:
            windows += tokenizer.windows(tokenizer.encode(read_text(path)), window)
    return _sample(windows, tokens)


def _chats(text: str) -> list[list[Message]]:
    turns = (re.split(r"^(User|Assistant): ", chat, flags=re.MULTILINE)[1:] for chat in text.split("\n===\n"))
    return [
        [Message(role.lower(), content.strip()) for role, content in zip(chat[::2], chat[1::2], strict=True)]
        for chat in turns
    ]


def first_tokens(windows: Sequence[list[int]], tokens: int) -> list[list[int]]:
    chosen = []
    for window in windows:
        if tokens > 0:
            chosen.append(window[:tokens])
            tokens -= len(chosen[-1])
    return chosen


def hold_out(windows: Sequence[list[int]], tokens: int) -> tuple[list[list[int]], list[list[int]]]:
    """The windows without their last tokens, and windows of those: so many, but an eighth at most."""
    total = sum(map(len, windows))
    kept = first_tokens(windows, total - min(tokens, total // 8))
    rest = [windows[len(kept) - 1][len(kept[-1]) :], *windows[len(kept) :]]
    return kept, [window for window in rest if len(window) > 1]


def _sample(windows: Sequence[list[int]], tokens: int) -> list[list[int]]:
    """In such an order that any run of them is spread over the text too."""
    return first_tokens([windows[number] for number in _evenly(len(windows))], tokens)


def _evenly(count: int) -> list[int]:
    """range(count), in such an order that its first few numbers, however many, are spread evenly over it."""
    golden = np.arange(count) * _GOLDEN_RATIO % 1  # each multiple falls in one of the widest gaps
    return golden.argsort().argsort().tolist()
