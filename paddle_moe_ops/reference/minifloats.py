"""The formats whose levels are small floats: what their public arrays stand for."""

import ml_dtypes
import numpy as np

FORMATS = ("mxfp4", "nvfp4", "fp8_block")


def decode(
    format: str, *, qweight: np.ndarray, scale: np.ndarray, global_scale: np.ndarray | None = None
) -> np.ndarray:
    """One expert's [K, N]. The formats define their values in float32, so this result is exact."""
    codes = qweight.view(np.uint8)
    if format == "fp8_block":
        levels = codes.view(ml_dtypes.float8_e4m3fn)
        blocks = [(128, 128), (64, 64), (1, 128), (1, 64)]
        width, depth = next(block for block in blocks if tuple(-(-np.array(levels.shape) // block)) == scale.shape)
    else:
        levels = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1).view(ml_dtypes.float4_e2m1fn)
        scale = scale.view(ml_dtypes.float8_e8m0fnu if format == "mxfp4" else ml_dtypes.float8_e4m3fn)
        width, depth = 1, 32 if format == "mxfp4" else 16
    column, row = np.indices(levels.shape, sparse=True)
    steps = scale.astype(np.float32)[column // width, row // depth]
    if global_scale is not None:
        steps *= global_scale.astype(np.float32)[:, None]
    return (levels.astype(np.float32) * steps).T
