"""quantize: checks the weights, feeds them to the native encoder piece by piece, and packs what it finds."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._library import call
from paddle_moe_ops.quant import host
from paddle_moe_ops.quant.formats import GROUP_ROWS, Format, as_floats, find_format, pack_local_scale
from paddle_moe_ops.quant.weight import QuantizedWeight, assemble
from paddle_moe_ops.reference.wintx import POSITION_OF_PERMUTED_ROW

# Python sees Ctrl-C only between pieces, and each piece is copied.
PIECE_WEIGHTS = 2**23
SECONDS_BEFORE_PROGRESS_BAR = 2.0


def quantize(
    w: paddle.Tensor | np.ndarray, format: str, *, group_size: int | None = None, k_order: str = "natural"
) -> QuantizedWeight:
    """Encode the float32, float16 or bfloat16 weights `w`, of shape [E, K, N], as "wint2", "wint2.5" or "wint2.75".

    K must be a multiple of 64, the only `group_size` of these formats. `k_order="permuted"` gives the row order of
    FastDeploy's CUTLASS kernel for wint2. The search runs on the CPU; the result is on the device of `w`.
    """
    found = find_format(format)
    k_order = found.check_k_order(k_order)
    if group_size not in (None, GROUP_ROWS):
        raise ValueError(f"group_size is {group_size!r} but must be {GROUP_ROWS} or None for {format}")
    host.require_array(w, "w")
    shape = list(w.shape)
    found.check_shape(shape, "w")

    def matrix(expert: int) -> np.ndarray:
        return as_floats(host.expert_array(w, expert), "w")

    # A pass of its own, so that a fault in the last expert does not cost a whole run.
    for expert in range(shape[0]):
        _require_finite(matrix(expert), expert)
    total, delay = int(np.prod(shape)), SECONDS_BEFORE_PROGRESS_BAR
    with tqdm(desc=f"quantising to {format}", total=total, unit=" weights", unit_scale=True, delay=delay) as bar:
        place = host.place_of(w)
        return assemble(found, shape, k_order, place, lambda e: _encode(matrix(e), found, k_order, bar.update))


def _require_finite(matrix: np.ndarray, expert: int) -> None:
    # On the bits, because NumPy is slow on 16-bit floats: read as signed and as unsigned integers, the largest
    # elements are the positive and the negative weight of the greatest magnitude.
    size = matrix.itemsize
    extremes = np.array([matrix.view(f"{kind}{size}").max().view(f"u{size}") for kind in "iu"]).view(matrix.dtype)
    with np.errstate(invalid="ignore"):
        if not np.isfinite(extremes).all():
            row, column = np.unravel_index(np.argmin(np.isfinite(matrix)), matrix.shape)
            raise ValueError(f"w[{expert}, {row}, {column}] is {matrix[row, column]} but weights must be finite")


def _encode(matrix: np.ndarray, format: Format, k_order: str, report: Callable[[int], object]) -> dict[str, np.ndarray]:
    """One expert's public arrays."""
    rows, columns = matrix.shape
    width = max(PIECE_WEIGHTS // rows // GROUP_ROWS, 1) * GROUP_ROWS
    pieces = []
    for first in range(0, columns, width):
        piece = matrix[:, first : first + width]
        if k_order == "permuted":
            piece = piece.reshape(-1, GROUP_ROWS, piece.shape[1])[:, np.argsort(POSITION_OF_PERMUTED_ROW)]
        pieces.append(_encode_piece(piece.reshape(rows, -1), format))
        report(piece.size)
    return {name: np.concatenate([piece[name] for piece in pieces], axis=-1) for name in pieces[0]}


def _encode_piece(piece: np.ndarray, format: Format) -> dict[str, np.ndarray]:
    outputs = call("pmo_quantize", host.as_tensor(piece, paddle.CPUPlace()), format.id, [])
    words, group_scales, column_values = map(host.as_array, outputs)
    packed = dict(zip(format.column_names, column_values, strict=False))
    packed["super_scale"] = packed["super_scale"].astype(ml_dtypes.bfloat16)
    if format.has_code_map:
        packed["local_scale"] = pack_local_scale(group_scales)
    else:
        words[:, -1] |= group_scales
    return packed | {"qweight": words.astype(format.qweight_type).reshape(-1, piece.shape[1])}
