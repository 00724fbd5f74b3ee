"""One safetensors file. Tensors are mapped, so only the bytes that are used are read, and they do not stay."""

import json
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_moe_ops.checkpoint.errors import CheckpointError

_TYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


class Entry(NamedTuple):
    """A tensor that has not been read."""

    file: "TensorFile"
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset)

    def fault(self, cause: str) -> CheckpointError:
        return CheckpointError(self.file.path, f"{self.name} {cause}")


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapping: Callable[[], np.memmap | None] = lambda: None
        if not path.is_file():
            raise CheckpointError(path, "is not a file" if path.exists() else "no such file")
        try:
            with path.open("rb") as file:
                start = file.read(64)
                # The library checks the header against the file, but cannot hand fp8 to NumPy.
                with safe_open(path, "numpy") as checked:
                    self.metadata: dict[str, str] = checked.metadata() or {}
                file.seek(_LENGTH_BYTES)
                header = json.loads(file.read(int.from_bytes(start[:_LENGTH_BYTES], "little")))
                self._data_offset = file.tell()
        except OSError as error:
            raise CheckpointError(path, error.strerror or str(error)) from error
        except SafetensorError as error:
            if start.startswith(b"version https://git-lfs"):
                raise CheckpointError(path, "is a Git LFS pointer, not the weights; run `git lfs pull`") from error
            raise CheckpointError(path, f"is truncated or is not a safetensors file ({error})") from error
        self._header = {name: entry for name, entry in header.items() if name != "__metadata__"}

    @property
    def names(self) -> list[str]:
        return list(self._header)

    def entry(self, name: str) -> Entry:
        if name not in self._header:
            raise CheckpointError(self.path, f"the tensor {name} is missing")
        found = self._header[name]
        if found["dtype"] not in _TYPES:
            raise CheckpointError(self.path, f"{name} has the type {found['dtype']}, which is not supported")
        dtype = np.dtype(_TYPES[found["dtype"]])  # type: ignore[call-overload]
        return Entry(self, name, dtype, tuple(found["shape"]), self._data_offset + found["data_offsets"][0])

    def mapped(self) -> np.memmap:
        """Arrays that are alive together share a mapping, since each mapping holds a file descriptor."""
        mapping = self._mapping()
        if mapping is None:
            mapping = np.memmap(self.path, np.uint8, "r")
            self._mapping = weakref.ref(mapping)
        return mapping
