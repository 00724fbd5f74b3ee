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
from paddle_moe_ops.formats.weight import QuantizedWeight, assemble
from paddle_moe_ops.ops.arguments import flag
from paddle_moe_ops.quant.metric import Hessian, metric_of, row_order

# Python sees Ctrl-C only between pieces, and each piece is copied.
PIECE_WEIGHTS = 2**23
GPU_PIECE_WEIGHTS = 2**27
WIDEST_BLOCK = 128  # of the columns that share a scale
SECONDS_BEFORE_PROGRESS_BAR = 2.0
Metrics = Callable[[int], paddle.Tensor | None]  # that of each expert's error


def quantize(
    w: paddle.Tensor | np.ndarray,
    format: str,
    *,
    group_size: int | None = None,
    k_order: str = "natural",
    hessian: Hessian | None = None,
    zero_point: bool = False,
) -> QuantizedWeight:
    """Encode the float32, float16 or bfloat16 weights `w`, of shape [E, K, N], with K a multiple of 64.

    `format` is "trellis2", "trellis2.5", "trellis3", "trellis4", "wint2", "wint2.5", "wint2.75", "wint4", "wint8",
    "mxfp4", "nvfp4", "fp8_block", "w8a8" or "fp8". wint4 and wint8 have a scale for each column, or for each
    `group_size` (32, 64 or 128) of its rows, and with `zero_point` a zero point beside each. `k_order="permuted"` gives
    the row order of FastDeploy's CUTLASS kernel for wint2.

    The result is on the device of `w`, or the current one for an array. The trellis formats are searched there too, and
    so is wint2.x unless there is a `hessian`; all other work is done on the CPU.

    `hessian` is the covariance `x.T @ x` of the inputs, at any scale: [K, K], or a function from an expert's number to
    that. With it the error of `x @ w` is kept small, not that of `w`. A matrix of zeros means plain encoding.
    """
    found = find_format(format)
    k_order = found.check_k_order(k_order)
    found.check_group_size(group_size)
    if flag("zero_point", zero_point) and "zero_point" not in found.optional_names:
        raise ValueError(f"zero_point is True but {format} has none; wint4 and wint8 do")
    host.require_array(w, "w")
    found.check_shape(w.shape, "w")
    place = host.place_of(w)
    metric = _metrics(hessian, w.shape[1], found, k_order)
    if host.is_gpu(place) and (found.encoder == "trellis" or (found.encodes_on_gpu and hessian is None)):
        return QuantizedWeight(format, w.shape, _encode_on_gpu(w, found, k_order, place, metric, callable(hessian)))
    require_finite(w, "w")
    options = {"zero_point": True} if zero_point else {}
    with _progress_bar(found, w.shape) as bar:

        def encode(expert: int) -> Packed:
            matrix = as_floats(host.expert_array(w, expert), "w")
            return _encode(matrix, metric(expert), found, k_order, group_size, bar.update, **options)

        return assemble(found, w.shape, k_order, place, encode)


def _metrics(hessian: Hessian | None, rows: int, format: Format, k_order: str) -> Metrics:
    if callable(hessian):
        return lambda expert: metric_of(hessian(expert), f"hessian({expert})", rows, format, k_order)
    shared = None if hessian is None else metric_of(hessian, "hessian", rows, format, k_order)
    return lambda _: shared


def _progress_bar(format: Format, shape: Sequence[int]) -> tqdm:
    total, delay = int(np.prod(shape)), SECONDS_BEFORE_PROGRESS_BAR
    return tqdm(
        desc=f"quantising to {format.name}", total=total, unit=" weights", unit_scale=True, delay=delay, leave=None
    )


def _encode_on_gpu(
    w: host.Array, format: Format, k_order: str, place: host.Place, metric: Metrics, one_at_a_time: bool
) -> paddle.Tensor:
    def encode(experts: paddle.Tensor, first: int) -> paddle.Tensor:
        if format.encoder == "trellis":
            feedback = None if (found := metric(first)) is None else host.moved(found, place)
            stored, not_finite = call("pmo_encode_trellis_on_gpu", experts, feedback, format.id)
        else:
            stored, not_finite = call("pmo_quantize_on_gpu", experts, format.id, k_order == "permuted")
        for expert in map(int, first + np.flatnonzero(host.as_array(not_finite))):
            _require_finite(as_floats(host.expert_array(w, expert), "w"), "w", expert)
        return stored

    count, weights = w.shape[0], w.shape[1] * w.shape[2]
    if isinstance(w, paddle.Tensor):
        as_floats(np.empty(0, host.numpy_type(w.dtype)), "w")
        w = host.contiguous(w.detach())
    else:
        w = as_floats(w, "w")
    step = 1 if one_at_a_time else max(GPU_PIECE_WEIGHTS // weights, 1)
    (layout,) = format.layouts(*w.shape[1:])
    data = host.moved(paddle.empty([count, layout.expert_bytes], "uint8"), place)
    with _progress_bar(format, w.shape) as bar:
        for first in range(0, count, step):
            end = min(first + step, count)
            piece = host.rows(w, first, end) if isinstance(w, paddle.Tensor) else host.as_tensor(w[first:end], place)
            host.rows(data, first, end).copy_(encode(piece, first), True)
            bar.update((end - first) * weights)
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
    **options: bool,
) -> Packed:
    """One expert's public arrays. An encoder takes [K, n] weights, with the `metric` of kernels/quantize/quantize.h."""
    encode = importlib.import_module(f"{__package__}.{format.encoder}").encode
    rows, columns = matrix.shape
    width = max(PIECE_WEIGHTS // rows // WIDEST_BLOCK, 1) * WIDEST_BLOCK
    pieces = []
    for first in range(0, columns, width):
        piece = matrix[slice(None) if k_order == "natural" else row_order(rows, k_order), first : first + width]
        pieces.append(encode(piece, format, group_size, metric, **options))
        report(piece.size)
    return format.join_columns(pieces)
