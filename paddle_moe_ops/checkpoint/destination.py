"""The folder that a conversion writes. Files gather in a hidden folder inside it, and config.json comes out last.

Only what a conversion wrote is ever deleted. Any other file that is in the way is refused, or moved aside.
"""

import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from paddle_moe_ops.checkpoint.config import CONFIG, Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.quantization import KEY, METHOD
from paddle_moe_ops.checkpoint.source import INDEX, SINGLE_FILE, UNFINISHED
from paddle_moe_ops.checkpoint.tensor_file import TensorFile

RECIPE = "recipe"  # the key in a shard's metadata that marks it as a conversion's
DRAFT = "draft-"  # starts the name of a staged shard whose scales are still to be trained
_SHARD_NAME = re.compile(rf"({DRAFT})?model-\d{{5}}-of-\d{{5}}\.safetensors")
_PART_OF_SOURCE = "is part of the source, which is never changed; name another folder"


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def order_metadata(path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes a shard's metadata in a random order. With that put right, equal runs give equal files."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length)) | {"__metadata__": metadata}
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


class Destination:
    def __init__(self, folder: Path, source_folder: Path, overwrite: bool) -> None:
        self.folder, self.staging, self._overwrite = folder, folder / UNFINISHED, overwrite
        self._lock, self._scratch = self.staging / "lock", self.staging / ".partial"
        if folder.resolve().is_relative_to(source_folder.resolve()):
            raise CheckpointError(folder, _PART_OF_SOURCE)
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(folder, "exists and is not a folder")
        if not self._lock.exists() and any(self.staging.glob("*")):
            raise CheckpointError(self.staging, "was not made by a conversion; move it, or name another folder")
        resuming = self.staging.is_dir() and not (folder / CONFIG).exists()
        if folder.exists() and any(folder.iterdir()) and not (resuming or overwrite):
            raise CheckpointError(folder, "is not empty; name a new folder, or pass --overwrite")

    def require_apart(self, inputs: Sequence[Path]) -> None:
        """`inputs` are the source's files, which may be links to other folders."""
        if any(path.resolve().parent in (self.folder.resolve(), self.staging.resolve()) for path in inputs):
            raise CheckpointError(self.folder, _PART_OF_SOURCE)

    def in_the_way(self, shards: Sequence[str], companions: Sequence[Path]) -> list[Path]:
        """Other people's files that the new checkpoint would replace or be hidden by, with the rest of their model."""
        names = {CONFIG, INDEX, SINGLE_FILE, *shards, *_indexed(self.folder)}
        names |= {path.name for path in companions if not _is_copy(self.folder / path.name, path)}
        # Without --overwrite, a config.json here is that of a run that has finished since this one began.
        replaced = [path for path in _converted_files(self.folder) if self._overwrite or path.name != CONFIG]
        found = [path for path in sorted(self.folder.glob("*")) if path.name in names and path not in replaced]
        if found and not self._overwrite:
            raise CheckpointError(found[0], "is in the way; move it, or pass --overwrite to have it set aside")
        return found

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.staging.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(self.folder, "another conversion is writing to this folder") from None
            shutil.rmtree(self._scratch, ignore_errors=True)  # half-written when a run was killed
            self._scratch.mkdir()
            yield
            self._scratch.rmdir()
            for path in _converted_files(self.staging):  # drafts, and an earlier run's shards of another model
                path.unlink()
            if list(self.staging.iterdir()) == [self._lock]:
                self._lock.unlink()
                self.staging.rmdir()

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        """The file appears among the staged ones whole, or not at all."""
        unfinished = self._scratch / name
        try:
            writer(unfinished)
            shutil.copymode(self._lock, unfinished)  # safetensors makes files that only their owner can read
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(self.staging / name)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            advice = "the same command resumes from here"
            raise CheckpointError(self.folder / name, f"cannot be written ({reason}); {advice}") from error
        finally:
            unfinished.unlink(missing_ok=True)

    def publish(self, shards: Sequence[str], companions: Sequence[Path]) -> Path | None:
        """Put the staged files in the place of an earlier checkpoint's. Returns where others were set aside."""
        for path in companions:
            self.write(path.name, partial(shutil.copyfile, path))
        aside, converted = None, _converted_files(self.folder)
        if others := self.in_the_way(shards, companions):
            aside = next(path for n in itertools.count(1) if not os.path.lexists(path := self.folder / f"replaced-{n}"))
            aside.mkdir()
            for path in others:
                path.rename(aside / path.name)
        for path in converted:
            path.unlink()
        for name in (*shards, *(path.name for path in companions), INDEX, CONFIG):
            (self.staging / name).replace(self.folder / name)
        return aside


def _converted_files(folder: Path) -> list[Path]:
    """Those that a conversion wrote, config.json first, since nothing loads without it."""
    shards = [path for path in sorted(folder.glob("*")) if _SHARD_NAME.fullmatch(path.name) and _has_recipe(path)]
    indexed = _indexed(folder)
    index = [folder / INDEX] if indexed and indexed <= {path.name for path in shards} else []
    config = [folder / CONFIG] if _section(folder / CONFIG, KEY).get("quant_method") == METHOD else []
    return [*config, *index, *shards]


def _has_recipe(path: Path) -> bool:
    with suppress(CheckpointError):
        return RECIPE in TensorFile(path).metadata
    return False


def _indexed(folder: Path) -> set[str]:
    return set(map(str, _section(folder / INDEX, "weight_map").values()))


def _section(path: Path, key: str) -> dict[str, object]:
    """Empty if the file is missing or faulty."""
    with suppress(CheckpointError):
        return Config.read(path).section(key).values
    return {}


def _is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and path.read_bytes() == original.read_bytes()
