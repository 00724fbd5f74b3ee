"""A checkpoint's tokenizer, from tokenizer.json or a SentencePiece model. No code of the checkpoint's is ever run.

Control tokens, such as the end of a turn, steer a model. Only markup, which is what a chat template makes, can spell
them. Any other text is escaped first, so that the same characters in it stay characters.
"""

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.source import Source

SETTINGS = "tokenizer_config.json"
_ESCAPE = "\ufdd0"  # a noncharacter: Unicode keeps these for a program's own use
_PART_OF_A_CHARACTER = "\ufffd"


class Tokenizer(ABC):
    ordinary_tokens: int  # how many there are, without those that were added later

    def __init__(self, source: Source, controls: Mapping[str, int], start: Sequence[int]) -> None:
        settings = optional_config(source, SETTINGS)
        self._control_ids = set(controls.values())
        self.named = _named_tokens(optional_config(source, "special_tokens_map.json")) | _named_tokens(settings)
        self._escapes = {ord(token[0]): token[0] + _ESCAPE for token in controls}
        first, last = (controls.get(self.named.get(name, "")) for name in ("bos_token", "eos_token"))
        if first is not None and settings.flag("add_bos_token", False):
            start = [first]
        self.start = list(start)  # what the model expects before a text
        self.end = last

    @abstractmethod
    def encode_markup(self, markup: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens are spelt out."""

    def escape(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # Python keeps such bytes of an argument or of stdin as lone surrogates
            raise ValueError(f"the text is not UTF-8, at character {error.start + 1}") from None
        return text.translate(self._escapes)

    def encode(self, text: str) -> list[int]:
        return self.encode_markup(self.escape(text))

    def answer(self, reply: list[int]) -> str:
        """What follows the reply's last control token, since a model's reasoning is left out of later turns."""
        controls = [position for position, token in enumerate(reply) if token in self._control_ids]
        return self.decode(reply[max(controls, default=-1) + 1 :])

    def windows(self, ids: list[int], length: int) -> list[list[int]]:
        """Runs of `length` tokens, the last perhaps fewer, each of which starts as a text does."""
        step = max(length - len(self.start), 1)
        return [self.start + ids[first : first + step] for first in range(0, len(ids), step)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of tokens as they come, in whole characters, though one may take several tokens."""
        ids = self.encode("a")  # at the start of a text, some decoders drop a space
        text = self.decode(ids)
        shown = len(text)
        for token in tokens:
            ids.append(token)
            text = self.decode(ids)
            if not text.endswith(_PART_OF_A_CHARACTER):
                yield text[shown:]
                shown = len(text)
        yield text[shown:].rstrip(_PART_OF_A_CHARACTER)


class _JsonTokenizer(Tokenizer):
    def __init__(self, source: Source, path: Path) -> None:
        import tokenizers

        description = Config.read(path).values
        try:
            controls = [token for token in description.get("added_tokens", []) if _is_control(token)]
            for token in controls:
                token["normalized"] = False  # so they are found first, and escapes are removed after that
            steps = [{"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}, description.get("normalizer")]
            description["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
            self._model = tokenizers.Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        except Exception as error:  # tokenizers raises nothing narrower
            raise CheckpointError(path, f"is not a tokenizer ({error})") from error
        self.ordinary_tokens = self._model.get_vocab_size(with_added_tokens=False)
        sample = self._model.encode("a")
        start = sample.ids[: len(list(itertools.takewhile(bool, sample.special_tokens_mask)))]
        names, added = {token["content"] for token in controls}, self._model.get_added_tokens_decoder()
        ids = {token.content: number for number, token in added.items() if token.content in names}
        super().__init__(source, ids, start)

    def encode_markup(self, markup: str) -> list[int]:
        return self._model.encode(markup, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(ids, skip_special_tokens=False)


class _SentencePieceTokenizer(Tokenizer):
    def __init__(self, source: Source, path: Path) -> None:
        import sentencepiece

        try:
            self._model = model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise CheckpointError(path, "is not a SentencePiece model") from error
        self.ordinary_tokens = len(model)
        settings, added = optional_config(source, SETTINGS), optional_config(source, "added_tokens.json")
        listed = settings.section("added_tokens_decoder")
        if unnumbered := [key for key in listed.values if not key.isdecimal()]:
            raise listed.fault(unnumbered[0], "listed under its token's number")
        named = {token: model.piece_to_id(token) for token in _named_tokens(settings).values()}
        self._controls = (
            {model.id_to_piece(token): token for token in range(len(model)) if model.is_control(token)}
            | {spelling: token for spelling, token in named.items() if not model.is_unknown(token)}
            | {spelling: added.integer(spelling, lowest=0) for spelling in added.values}
            | {listed.section(token).text("content"): int(token) for token in listed.values}
        )
        self._controls.pop("", None)  # no text could spell it
        self._spellings = {token: spelling for spelling, token in self._controls.items()}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        super().__init__(source, self._controls, [])

    def encode_markup(self, markup: str) -> list[int]:
        ids = []
        for piece in self._pattern.split(markup):
            ids += [self._controls[piece]] if piece in self._controls else self._encode_text(piece.replace(_ESCAPE, ""))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        known = (token for token in ids if token in self._spellings or token < len(self._model))
        runs = itertools.groupby(known, self._spellings.__contains__)
        return "".join(
            "".join(map(self._spellings.__getitem__, run)) if control else self._model.decode(list(run))
            for control, run in runs
        )

    def _encode_text(self, text: str) -> list[int]:
        """SentencePiece finds its user-defined symbols in any text. Those that are control tokens are spelt out."""
        ids: list[int] = []
        for token in self._model.encode(text):
            is_control = token in self._spellings and not self._model.is_unknown(token)
            ids += itertools.chain(*map(self._spell, self._spellings[token])) if is_control else [token]
        return ids

    def _spell(self, character: str) -> list[int]:
        token = self._model.piece_to_id(character)
        in_bytes = [f"<0x{byte:02X}>" for byte in character.encode()]
        return self._model.piece_to_id(in_bytes) if self._model.is_unknown(token) else [token]


def load_tokenizer(source: Source, vocab_size: int) -> Tokenizer:
    """`vocab_size` is the model's."""
    for name, kind in (("tokenizer.json", _JsonTokenizer), ("tokenizer.model", _SentencePieceTokenizer)):
        if (path := source.path(name)).exists():
            tokenizer = kind(source, path)
            if (size := tokenizer.ordinary_tokens) > vocab_size:
                raise CheckpointError(
                    path, f"has {size} tokens but the model has {vocab_size}, so it is another model's"
                )
            return tokenizer
    raise CheckpointError(source.folder, "has no tokenizer; copy the model's tokenizer.json or tokenizer.model there")


def optional_config(source: Source, name: str) -> Config:
    path = source.path(name)
    return Config.read(path) if path.exists() else Config(path, {})


def _is_control(token: Mapping[str, Any]) -> bool:
    """DeepSeek's turn markers and Qwen's <think> are not marked as special. Other added tokens are runs of spaces."""
    return token["special"] or bool(re.fullmatch("<.+>", token["content"]))


def _named_tokens(settings: Config) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    values = {name: value for name, value in settings.values.items() if name.endswith("_token")}
    spellings = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}
