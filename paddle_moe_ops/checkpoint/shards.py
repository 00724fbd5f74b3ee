"""A checkpoint's tensors by name, whether they are in one file or in many."""

from collections.abc import Sequence
from pathlib import Path

from paddle_moe_ops.checkpoint.config import CONFIG, Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.source import INDEX, SINGLE_FILE, Source
from paddle_moe_ops.checkpoint.tensor_file import Entry, TensorFile

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pdparams", "*.pkl")


class Shards:
    """A shard is opened, and downloaded, only when one of its tensors is asked for."""

    def __init__(self, source: Source, only: Path | None = None) -> None:
        """`only` is a file to read in place of all the source's."""
        self._source = source
        self._files: dict[str, TensorFile] = {}
        if only:
            self._files[only.name] = file = TensorFile(only)
            self.listing, self._file_names = only, dict.fromkeys(file.names, only.name)
        # The single file comes first, as in transformers, which leaves an old index behind when it saves one.
        elif (source.folder / INDEX).exists() and not (source.folder / SINGLE_FILE).exists():
            self.listing, self._file_names = source.folder / INDEX, _read_index(source)
        else:
            self.listing = source.path(SINGLE_FILE)
            if not self.listing.exists():
                raise _no_weights(source.folder)
            self._file_names = dict.fromkeys(self._file(SINGLE_FILE).names, SINGLE_FILE)

    @property
    def names(self) -> list[str]:
        return list(self._file_names)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries())

    def __contains__(self, name: str) -> bool:
        return name in self._file_names

    def files(self) -> list[TensorFile]:
        return [self._file(name) for name in sorted(set(self._file_names.values()))]

    def entries(self, prefix: str = "") -> list[Entry]:
        """The tensors whose names begin so, with any that their shards hold and the index omits."""
        listed = {name: self.entry(name) for name in self._file_names if name.startswith(prefix)}
        files = dict.fromkeys(entry.file for entry in listed.values())
        omitted = {name: file for file in files for name in file.names if name.startswith(prefix) and name not in self}
        return [*listed.values(), *(file.entry(name) for name, file in omitted.items())]

    def entry(self, name: str, *shapes: Sequence[int]) -> Entry:
        """If `shapes` are given, the tensor must have one of them."""
        if name not in self:
            raise CheckpointError(self.listing, f"the tensor {name} is missing")
        entry = self._file(self._file_names[name]).entry(name)
        if shapes and entry.shape not in map(tuple, shapes):
            raise entry.fault(f"has shape {list(entry.shape)} but {CONFIG} implies {list(shapes[0])}")
        return entry

    def _file(self, name: str) -> TensorFile:
        if name not in self._files:
            self._files[name] = TensorFile(self._source.path(name))
        return self._files[name]


def _read_index(source: Source) -> dict[str, str]:
    index = Config.read(source.folder / INDEX)
    weight_map = index.section("weight_map")
    if not weight_map.values:
        raise CheckpointError(index.path, "weight_map is missing or empty")
    files = {name: weight_map.text(name) for name in weight_map.values}
    for file in sorted(set(files.values())):
        if not source.holds(file):
            raise CheckpointError(index.path, f"names {file!r}, which is outside the checkpoint's folder")
    return files


def _no_weights(folder: Path) -> CheckpointError:
    if any(folder.glob("*.safetensors")):
        return CheckpointError(folder / INDEX, f"no such file, and no {SINGLE_FILE} either")
    pickles = sorted(path for pattern in _PICKLES for path in folder.glob(pattern))
    refusal = "never loaded, since that can run code; save the model as safetensors"
    if pickles:
        return CheckpointError(pickles[0], f"is a pickle, which is {refusal}")
    return CheckpointError(folder, f"has neither {SINGLE_FILE} nor {INDEX}; a pickle is {refusal}")
