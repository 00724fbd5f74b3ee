"""Reads a file of training data: plain text, or JSON lines that each have a `text` or `messages`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from paddle_moe_ops.model.chat_template import Message
from paddle_moe_ops.model.text_file import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?{\s*"')
_STARTS_AS_LIST = re.compile(r"\s*\[\s*{")
_ROLES = ("system", "user", "assistant")
_FOR_TEMPLATES = ("tools", "documents", "system", "chat_template_kwargs")  # elsewhere these change a chat's tokens


class Record(NamedTuple):
    line: int  # 0 for a whole file of plain text
    content: str | list[Message]


def read_records(path: Path) -> list[Record]:
    text = read_text(path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not _STARTS_AS_JSON.match(text):
        return [Record(0, text)]
    if _STARTS_AS_LIST.match(text):
        raise ValueError(f"{path}: is a JSON list, but must have one object on each line, as `jq -c '.[]'` writes")
    records = []
    for number, line in enumerate(text.split("\n"), 1):  # splitlines would also cut at characters that JSON may hold
        try:
            if line.strip():
                records.append(Record(number, _content(line)))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return records


def _content(line: str) -> str | list[Message]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"is not valid JSON ({cause}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise ValueError(f"is {_shown(record)}, but each line must be one JSON object")
    text, messages = record.get("text"), record.get("messages")
    if (text is None) == (messages is None):
        raise ValueError(f'is {_shown(record)} but must have "text" or "messages", and not both')
    if messages is None:
        return _words('"text"', text)
    if unsupported := [key for key in _FOR_TEMPLATES if record.get(key)]:
        raise ValueError(f'has "{unsupported[0]}" beside "messages", which is not supported')
    if not isinstance(messages, list):
        raise ValueError(f'"messages" is {_shown(messages)} but must be a list')
    chat = [_message(f"message {number}", message) for number, message in enumerate(messages, 1)]
    answers = [place for place, message in enumerate(chat) if message.role == "assistant"]
    if not answers:
        raise ValueError("has no message from the assistant, so there is nothing to learn")
    for place in answers:
        if not place or place - 1 in answers:
            raise ValueError(f"message {place + 1} is the assistant's, so it must follow the user's or the system's")
    return chat


def _message(name: str, message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise ValueError(f'{name} is {_shown(message)} but must have a "role" that is one of {", ".join(_ROLES)}')
    if others := [key for key, value in message.items() if key not in Message._fields and value not in (None, [])]:
        raise ValueError(f"{name} has {_shown(others[0])}, but only its role and content are supported")
    role, content = message["role"], message.get("content")
    return Message(role, "" if (role, content) == ("system", "") else _words(f'the "content" of {name}', content))


def _words(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} is {_shown(value)} but must be a string that is not blank")
    return value


def _shown(value: Any) -> str:
    spelt = json.dumps(value)
    return spelt if len(spelt) <= 60 else f"{spelt[:57]}..."
