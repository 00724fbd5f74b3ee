"""Puts pieces of one expert's packed arrays together again: the inverse of `Format.cut`."""

from collections.abc import Mapping, Sequence

import numpy as np

from paddle_moe_ops.quant.formats import (
    GROUP_ROWS,
    Format,
    WeightOnlyFormat,
    pack_local_scale,
    scales_for_64_rows,
    unpack_local_scale,
)

Packed = Mapping[str, np.ndarray]


def join_columns(format: Format, pieces: Sequence[Packed]) -> dict[str, np.ndarray]:
    axes = {"qweight": 0} if isinstance(format, WeightOnlyFormat) else {}
    return {name: np.concatenate([piece[name] for piece in pieces], axes.get(name, -1)) for name in pieces[0]}


def join_rows(format: Format, pieces: Sequence[Packed]) -> dict[str, np.ndarray]:
    joined = {name: array for name, array in pieces[0].items() if array.ndim == 1}
    for name, array in joined.items():
        if any(piece[name].tobytes() != array.tobytes() for piece in pieces):
            raise ValueError(f"pieces of a {format.name} weight differ in {name}, so they were not cut from one weight")
    if isinstance(format, WeightOnlyFormat):
        groups = [piece["qweight"].shape[1] // GROUP_ROWS for piece in pieces]
        blocks = [
            piece["qweight"].reshape(-1, count, 2 * GROUP_ROWS) for piece, count in zip(pieces, groups, strict=True)
        ]
        joined["qweight"] = np.concatenate(blocks, 1).reshape(-1, sum(groups) * GROUP_ROWS)
        if "scale" not in joined:
            scales = [piece["scale"] for piece in pieces]
            if any(2 * len(scale) != count for scale, count in zip(scales, groups, strict=True)):
                scales = [*map(scales_for_64_rows, scales, groups)]
            joined["scale"] = np.concatenate(scales)
        return joined
    joined["qweight"] = np.concatenate([piece["qweight"] for piece in pieces])
    if format.has_code_map:
        scales = [
            unpack_local_scale(piece["local_scale"])[: len(piece["qweight"]) // format.qweight_rows] for piece in pieces
        ]
        joined["local_scale"] = pack_local_scale(np.concatenate(scales))
    return joined
