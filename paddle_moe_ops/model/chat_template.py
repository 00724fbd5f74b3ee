"""A checkpoint's chat template. It comes from a stranger, so it runs in Jinja's sandbox; messages are only its data."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.source import Source
from paddle_moe_ops.model.text_file import read_text
from paddle_moe_ops.model.tokenizer import SETTINGS, Tokenizer, optional_config

FILE = "chat_template.jinja"
# transformers' own tag, which marks the assistant's words for training and prints them unchanged
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    content: str


class ChatTemplate:
    def __init__(self, path: Path, code: str, tokenizer: Tokenizer) -> None:
        self._path, self._tokenizer = path, tokenizer
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        try:
            self._template = sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", code))
        except TemplateError as error:
            raise CheckpointError(path, f"has a faulty chat template ({error})") from error

    def encode(self, messages: Sequence[Message], now: datetime | None = None) -> list[int]:
        """Unless the assistant spoke last, the tokens end where its answer begins. Some templates tell the date."""
        escaped = [{"role": role, "content": self._tokenizer.escape(content)} for role, content in messages]
        try:
            markup = self._template.render(
                self._tokenizer.named,
                messages=escaped,
                add_generation_prompt=messages[-1].role != "assistant",
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=(now or datetime.now()).strftime,
            )
        except Exception as error:  # a template can raise whatever Python's operators do
            raise CheckpointError(self._path, f"has a chat template that fails on these messages ({error})") from error
        if not markup:
            raise CheckpointError(self._path, "has a chat template that gives no text")
        return self._tokenizer.encode_markup(markup)


class Conversation:
    def __init__(self, template: ChatTemplate, system: str | None) -> None:
        self._template, self._opening = template, [Message("system", system)] if system else []
        self._turns: list[Message] = []

    def prompt(self, message: str, remembering: bool = True) -> list[int]:
        """What the model reads before it answers the user's next message."""
        return self._template.encode([*self._opening, *(self._turns if remembering else []), Message("user", message)])

    def add(self, message: str, answer: str) -> None:
        self._turns += [Message("user", message), Message("assistant", answer)]

    def forget_to_fit(self, message: str, tokens: int) -> bool:
        """Drops the oldest turns until the prompt has at most so many tokens. Returns whether any went."""
        before = len(self._turns)
        while self._turns and len(self.prompt(message)) > tokens:
            del self._turns[:2]
        return len(self._turns) < before


def find_chat_template(source: Source, tokenizer: Tokenizer) -> ChatTemplate | None:
    if (path := source.path(FILE)).exists():
        return ChatTemplate(path, read_text(path), tokenizer)
    settings = optional_config(source, SETTINGS)
    code = settings.get("chat_template")
    if isinstance(code, list):  # one for each use
        code = next((t.get("template") for t in code if isinstance(t, dict) and t.get("name") == "default"), code)
    if not isinstance(code, str | None):
        raise settings.fault("chat_template", "a template, or a list that holds one named default")
    return ChatTemplate(settings.path, code, tokenizer) if code else None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
