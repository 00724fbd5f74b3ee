"""The folder that a conversion writes. Files gather in a hidden folder inside it, and config.json comes out last."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.source import INDEX, UNFINISHED


class Destination:
    def __init__(self, folder: Path, source_folder: Path, inputs: Sequence[Path], overwrite: bool) -> None:
        """`inputs` are the files that the conversion reads, which may be links to other folders."""
        self.folder, self.staging = folder, folder / UNFINISHED
        real = folder.resolve()
        if real.is_relative_to(source_folder.resolve()) or any(path.resolve().parent == real for path in inputs):
            raise CheckpointError(folder, "is part of the source, which is never changed; name another folder")
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(folder, "exists and is not a folder")
        resuming = self.staging.is_dir() and not (folder / CONFIG).exists()
        if folder.exists() and any(folder.iterdir()) and not (resuming or overwrite):
            raise CheckpointError(folder, "is not empty; name a new folder, or pass --overwrite")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.staging.mkdir(parents=True, exist_ok=True)
        with (self.staging / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(self.folder, "another conversion is writing to this folder") from None
            for leftover in self.staging.glob(".*"):  # half-written when a run was killed
                leftover.unlink()
            yield
        shutil.rmtree(self.staging)

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        """The file appears among the staged ones whole, or not at all."""
        partial = self.staging / f".{name}"
        try:
            writer(partial)
            shutil.copymode(self.staging / "lock", partial)  # safetensors makes files that only their owner can read
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.staging / name)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            advice = "the same command resumes from here"
            raise CheckpointError(self.folder / name, f"cannot be written ({reason}); {advice}") from error
        finally:
            partial.unlink(missing_ok=True)

    def publish(self, names: Sequence[str]) -> None:
        """Put the staged files in the place of an earlier checkpoint's. Other files in the folder stay."""
        for old in (self.folder / CONFIG, self.folder / INDEX, *self.folder.glob("model*.safetensors")):
            old.unlink(missing_ok=True)
        for name in (*names, INDEX, CONFIG):
            (self.staging / name).replace(self.folder / name)
