"""JSON files, and checked access to their values."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paddle_moe_ops.checkpoint.errors import CheckpointError

CONFIG = "config.json"
Keys = str | tuple[str, ...]  # a key, or its spellings, which must agree


class Config:
    """A JSON object. A key that is absent or null takes the default, and is an error where there is none."""

    def __init__(self, path: Path, values: dict[str, Any], parent: str = "", top: "Config | None" = None) -> None:
        self.path, self.values, self._parent = path, values, parent
        self.top: Config = top or self  # the whole file, of which this may be a section
        self.keys_read: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_bytes())  # from bytes, json takes a BOM and UTF-16 in its stride
        except OSError as error:
            raise CheckpointError(path, error.strerror or str(error)) from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(path, f"is not valid JSON ({error})") from error
        if not isinstance(values, dict):
            raise CheckpointError(path, "must hold a JSON object")
        return cls(path, values)

    def get(self, key: str) -> Any:
        """Unchecked, and None if absent."""
        self.keys_read.add(key)
        return self.values.get(key)

    def integer(self, keys: Keys, default: int | None = None, lowest: int = 1) -> int:
        key, value = self._find(keys, default)
        if type(value) is not int or value < lowest:
            raise self.fault(key, f"a whole number, {lowest} or more")
        return self._bounded(key, value)

    def repeated_integer(self, keys: Keys) -> int:
        """A positive number, which may be listed once for each layer."""
        key, value = self._find(keys, None)
        items = value if isinstance(value, list) and value else [value]
        if any(type(item) is not int or item < 1 or item != items[0] for item in items):
            raise self.fault(key, "a whole number, 1 or more, and the same in every layer")
        return self._bounded(key, items[0])

    def integers(self, key: str) -> list[int]:
        _, value = self._find(key, [])
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            raise self.fault(key, "a list of whole numbers")
        return value

    def number(self, key: str, default: float) -> float:
        _, value = self._find(key, default)
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self.fault(key, "a finite number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        """Null is false, as it is to the model classes."""
        _, value = self._find(key, default and key not in self.values)
        if value not in (True, False):
            raise self.fault(key, "true or false")
        return bool(value)

    def text(self, keys: Keys, default: str | None = None, among: Collection[str] = ()) -> str:
        key, value = self._find(keys, default)
        if not isinstance(value, str) or (among and value not in among):
            raise self.fault(key, f"one of {', '.join(among)}" if among else "a string")
        return value

    def texts(self, keys: Keys, among: Collection[str] = ()) -> list[str]:
        key, value = self._find(keys, [])
        if not isinstance(value, list) or any(type(item) is not str or (among and item not in among) for item in value):
            raise self.fault(key, f"a list of {' and '.join(among) or 'strings'}")
        return value

    def section(self, key: str) -> "Config":
        _, value = self._find(key, {})
        if not isinstance(value, dict):
            raise self.fault(key, "an object")
        return Config(self.path, value, f"{self._parent}{key}.", self.top)

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.fault(key, "absent, since it is not supported")

    def fault(self, key: str, wanted: str) -> CheckpointError:
        found = json.dumps(self.values.get(key))[:100]
        return CheckpointError(self.path, f"{self._parent}{key} is {found} but must be {wanted}")

    def _bounded(self, key: str, value: int) -> int:
        if value >= 2**63:
            raise self.fault(key, "under 2^63")
        return value

    def _find(self, keys: Keys, default: object) -> tuple[str, Any]:
        keys = (keys,) if isinstance(keys, str) else keys
        if stated := [key for key in keys if self.get(key) is not None]:
            first, value = stated[0], self.values[stated[0]]
            for key in stated[1:]:
                if self.values[key] != value:
                    raise self.fault(key, f"the same as {first}, its other name")
            return first, value
        if default is None:
            raise CheckpointError(self.path, f"{self._parent}{keys[0]} is missing")
        return keys[0], default
