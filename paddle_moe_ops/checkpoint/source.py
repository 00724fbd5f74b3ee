"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub, from which each comes when first needed."""

import os
import re
from pathlib import Path, PurePosixPath

from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.side_files import SIDE_FILES

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
UNFINISHED = ".unfinished"  # the folder in which a conversion gathers its files
# What goes with the weights: the tokenizer, the licence, the model's own code.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.md", "*.py", "LICENSE*", "NOTICE*")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source:
    def __init__(self, name: str | os.PathLike[str], download: bool = True, revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the checkpoint is {name!r} but must be a folder or a name on the Hugging Face hub")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise TypeError(f"revision is {revision!r} but must be a commit's hash, a branch or a tag")
        self.folder, self._download, self._revision = Path(name).expanduser(), download, revision
        self.name = os.fspath(name)
        self._hub_name: str | None = None
        if (self.folder / UNFINISHED).is_dir() and not (self.folder / CONFIG).exists():
            raise CheckpointError(name, "is an unfinished conversion; the command that began it resumes it")
        if self.folder.is_dir():
            if revision:
                raise CheckpointError(name, f"is a folder, but revision is {revision!r}, which needs a name on the hub")
            return
        if self.folder.exists():
            raise CheckpointError(name, f"is a file; name the folder that holds {CONFIG} and the safetensors files")
        if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
            raise CheckpointError(name, "no such folder")
        self._hub_name = name
        self._fetch(CONFIG, INDEX, *SIDE_FILES)
        self._revision = self.folder.name  # so that later files come from the same commit

    def path(self, name: str) -> Path:
        """The file may not exist."""
        if self._hub_name and not (self.folder / name).exists():
            self._fetch(name, CONFIG)  # the hub's client warns if no file matches
        return self.folder / name

    def holds(self, name: str) -> bool:
        """Whether a name stays inside the folder. The hub's cache links each file to its own store, which is fine."""
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
            return False
        folder = self.folder.resolve()
        path = folder / name
        if Path(os.path.realpath(path)).is_relative_to(folder):
            return True
        snapshots = next((parent for parent in folder.parents if parent.name == "snapshots"), None)
        if snapshots is None or not path.is_symlink():
            return False
        return (path.parent / path.readlink()).parent.resolve() == (snapshots.parent / "blobs").resolve()

    def companions(self) -> list[Path]:
        if self._hub_name:
            self._fetch(*COMPANIONS)
        paths = {path for pattern in COMPANIONS for path in self.folder.glob(pattern) if path.is_file()}
        replaced = (CONFIG, *SIDE_FILES)  # by the config that a conversion writes
        return sorted(path for path in paths if path.name not in replaced and not path.name.endswith(".index.json"))

    def _fetch(self, *patterns: str) -> None:
        from huggingface_hub import snapshot_download

        assert self._hub_name
        try:
            folder = snapshot_download(
                self._hub_name,
                revision=self._revision,
                allow_patterns=list(patterns),
                local_files_only=not self._download,
            )
        except Exception as error:  # the hub's errors, and those of the HTTP library that this version of it uses
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            failure = f"the hub did not give {patterns[0]} ({reason})" if self._download else "not downloaded"
            failure += f" at revision {self._revision}" if self._revision else ""
            raise CheckpointError(self._hub_name, f"no such folder, and {failure}") from error
        self.folder = Path(folder)
