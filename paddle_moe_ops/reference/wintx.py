"""The weights that the public arrays of wint2, wint2.5 and wint2.75 stand for."""

import numpy as np

_POSITIONS = np.arange(64)
POSITION_OF_PERMUTED_ROW = 16 * (_POSITIONS % 8 // 2) + 2 * (_POSITIONS // 8) + _POSITIONS % 2
# Words a group, the shift of each of a word's weights, and the bits in a window.
_WINDOWS = {
    "wint2": (16, (9, 6, 3, 0), 6),
    "wint2.5": (10, (13, 11, 9, 6, 4, 2, 0), 3),
    "wint2.75": (22, (4, 2, 0), 4),
}


def decode(format: str, *, k_order: str | None = None, **packed: np.ndarray) -> np.ndarray:
    """Return [..., K, N]. The formats define their values in float32, so this result is exact."""
    words, shifts, bits = _WINDOWS[format]
    qweight = packed["qweight"]
    *experts, _, columns = qweight.shape
    codes = qweight.view(f"u{qweight.itemsize}")
    if format == "wint2":
        mapped = codes.astype(np.float32) * packed["code_scale"][..., None, :] + packed["code_zp"][..., None, :]
        codes = np.floor(mapped + np.float32(0.5)).astype(np.int32).astype(np.uint16)
    codes = codes.reshape(*experts, -1, words, columns)
    groups = codes.shape[-3]

    windows = np.stack([(codes >> shift & 2**bits - 1).astype(np.int8) for shift in shifts], axis=-2)
    levels = windows.reshape(*experts, groups, -1, columns)[..., :64, :] - np.int8(2 ** (bits - 1))
    if k_order == "permuted":
        levels = levels[..., POSITION_OF_PERMUTED_ROW, :]

    if format == "wint2":
        pairs = packed["local_scale"].view(np.uint8)
        local = np.stack([pairs >> 4, pairs & 15], axis=-2).reshape(*experts, -1, columns)[..., :groups, :]
    else:
        local = codes[..., -1, :] & 2 ** shifts[0] - 1
    steps = local.astype(np.float32) * packed["super_scale"].astype(np.float32)[..., None, :]
    return (levels * steps[..., None, :]).reshape(*experts, -1, columns)
