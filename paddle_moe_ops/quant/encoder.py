"""quantize: checks the weights, feeds them to their format's encoder piece by piece, and packs what it finds."""

import importlib
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.formats.arrays import Packed, as_floats
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.registry import find_format
from paddle_moe_ops.formats.table import GROUP_ROWS
from paddle_moe_ops.formats.weight import QuantizedWeight, assemble
from paddle_moe_ops.quant.metric import Hessian, metric_of, row_order

# Python sees Ctrl-C only between pieces, and each piece is copied.
PIECE_WEIGHTS = 2**23
UPLOADED_WEIGHTS = 2**27  # of an array, on the GPU at once
SECONDS_BEFORE_PROGRESS_BAR = 2.0
Problem = tuple[np.ndarray, paddle.Tensor | None]  # one expert's finite weights, and the metric of their error


def quantize(
    w: paddle.Tensor | np.ndarray,
    format: str,
    *,
    group_size: int | None = None,
    k_order: str = "natural",
    hessian: Hessian | None = None,
) -> QuantizedWeight:
    """Encode the float32, float16 or bfloat16 weights `w`, of shape [E, K, N], with K a multiple of 64.

    `format` is "wint2", "wint2.5", "wint2.75", "wint4", "wint8", "w8a8" or "fp8". wint4 and wint8 have a scale for each
    column, or for each `group_size` (64 or 128) of its rows. `k_order="permuted"` gives the row order of FastDeploy's
    CUTLASS kernel for wint2. The result is on the device of `w`, or the current one for an array. The wint2.x formats
    are searched there too, unless there is a `hessian`; all other work is done on the CPU.

    `hessian` is the covariance `x.T @ x` of the inputs, at any scale: [K, K], or a function from an expert's number to
    that. With it the error of `x @ w` is kept small, not that of `w`. A matrix of zeros means plain encoding.
    """
    found = find_format(format)
    k_order = found.check_k_order(k_order)
    found.check_group_size(group_size)
    host.require_array(w, "w")
    found.check_shape(w.shape, "w")
    place = host.place_of(w)
    if hessian is None and host.is_gpu(place) and found.encodes_on_gpu:
        return QuantizedWeight(format, w.shape, _encode_on_gpu(w, found, k_order, place))
    require_finite(w, "w")
    rows = w.shape[1]
    shared = None if hessian is None or callable(hessian) else metric_of(hessian, "hessian", rows, found, k_order)

    def problem(expert: int) -> Problem:
        metric = metric_of(hessian(expert), f"hessian({expert})", rows, found, k_order) if callable(hessian) else shared
        return as_floats(host.expert_array(w, expert), "w"), metric

    return encode_experts(found, w.shape, k_order, place, problem, group_size)


def encode_experts(
    format: Format,
    shape: Sequence[int],
    k_order: str,
    place: host.Place,
    problem: Callable[[int], Problem],
    group_size: int | None = None,
) -> QuantizedWeight:
    with _progress_bar(format, shape) as bar:
        return assemble(
            format, shape, k_order, place, lambda e: _encode(*problem(e), format, k_order, group_size, bar.update)
        )


def _progress_bar(format: Format, shape: Sequence[int]) -> tqdm:
    total, delay = int(np.prod(shape)), SECONDS_BEFORE_PROGRESS_BAR
    return tqdm(
        desc=f"quantising to {format.name}", total=total, unit=" weights", unit_scale=True, delay=delay, leave=None
    )


def _encode_on_gpu(w: paddle.Tensor | np.ndarray, format: Format, k_order: str, place: host.Place) -> paddle.Tensor:
    def encode(experts: paddle.Tensor, first: int) -> paddle.Tensor:
        stored, not_finite = call("pmo_quantize_on_gpu", experts, format.id, k_order == "permuted")
        for expert in map(int, first + np.flatnonzero(host.as_array(not_finite))):
            _require_finite(as_floats(host.expert_array(w, expert), "w"), "w", expert)
        return stored

    if isinstance(w, paddle.Tensor):
        as_floats(np.empty(0, host.numpy_type(w.dtype)), "w")
        return encode(host.contiguous(w.detach()), 0)
    array, step = as_floats(w, "w"), max(UPLOADED_WEIGHTS // w[0].size, 1)
    (layout,) = format.layouts(*w.shape[1:])
    data = paddle.empty([len(w), layout.expert_bytes], "uint8")
    with _progress_bar(format, w.shape) as bar:
        for first in range(0, len(w), step):
            piece = array[first : first + step]
            host.rows(data, first, first + len(piece)).copy_(encode(host.as_tensor(piece, place), first), True)
            bar.update(piece.size)
    return data


def require_finite(w: paddle.Tensor | np.ndarray, name: str) -> None:
    """A pass of its own, so that a fault in the last expert does not cost a whole run."""
    for expert in range(w.shape[0]):
        _require_finite(as_floats(host.expert_array(w, expert), name), name, expert)


def _require_finite(matrix: np.ndarray, name: str, expert: int) -> None:
    # On the bits, because NumPy is slow on 16-bit floats: read as signed and as unsigned integers, the largest
    # elements are the positive and the negative weight of the greatest magnitude.
    size = matrix.itemsize
    extremes = np.array([matrix.view(f"{kind}{size}").max().view(f"u{size}") for kind in "iu"]).view(matrix.dtype)
    with np.errstate(invalid="ignore"):
        if not np.isfinite(extremes).all():
            row, column = np.unravel_index(np.argmin(np.isfinite(matrix)), matrix.shape)
            raise ValueError(f"{name}[{expert}, {row}, {column}] is {matrix[row, column]} but weights must be finite")


def _encode(
    matrix: np.ndarray,
    metric: paddle.Tensor | None,
    format: Format,
    k_order: str,
    group_size: int | None,
    report: Callable[[int], object],
) -> Packed:
    """One expert's public arrays. An encoder takes [K, n] weights, with the `metric` of kernels/quantize/quantize.h."""
    encode = importlib.import_module(f"{__package__}.{format.encoder}").encode
    rows, columns = matrix.shape
    width = max(PIECE_WEIGHTS // rows // GROUP_ROWS, 1) * GROUP_ROWS
    pieces = []
    for first in range(0, columns, width):
        piece = matrix[slice(None) if k_order == "natural" else row_order(rows, k_order), first : first + width]
        pieces.append(encode(piece, format, group_size, metric))
        report(piece.size)
    return format.join_columns(pieces)
