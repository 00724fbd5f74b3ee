"""The weights that the public arrays of the trellis formats stand for, bit by bit."""

import numpy as np

# As docs/trellis.md states them: words a group, bits a window, and the multiplier.
CODES = {
    "trellis2": (4, 12, 0x4982123D),
    "trellis2.5": (5, 12, 0xC17CF502),
    "trellis3": (6, 12, 0xD431A046),
    "trellis4": (8, 13, 0x8B19B2BE),
}
GAINS, SIGNS = (4, 4, 4, 6, 10, 24), 0x9E3779B97F4A7C15


def decode(format: str, qweight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return [..., K, N]. The formats define their values as one float32 product, so this result is exact."""
    step, window_bits, multiplier = CODES[format]
    *experts, _, columns = qweight.shape
    words = qweight.view(np.uint32).swapaxes(-1, -2).reshape(*experts, columns, -1, step)
    stream = np.unpackbits(np.ascontiguousarray(words, ">u4").view(np.uint8), axis=-1)

    windows = np.zeros((*stream.shape[:-1], 32), np.int64)
    for bit in range(window_bits):
        windows = 2 * windows + stream[..., (np.arange(32) * step + bit) % (32 * step)]
    hashes = windows * multiplier % 2**32
    halves = np.stack([hashes % 2**16, hashes // 2**16], axis=-1).reshape(*stream.shape[:-1], 64)
    u = halves // 16 % 256
    levels = np.maximum(u, np.maximum(2 * u - 128, 4 * u - 512)) * np.where(halves < 2**15, 1.0, -1.0)
    leading_zeros = np.cumprod(1 - stream[..., : len(GAINS) - 1], axis=-1).sum(axis=-1, keepdims=True)

    hadamard = np.ones((1, 1))
    while len(hadamard) < 64:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    signs = np.array([-1 if SIGNS >> i & 1 else 1 for i in range(64)])
    integers = signs * np.array(GAINS)[leading_zeros] * (levels @ hadamard).astype(np.int64)
    steps = (scale.astype(np.float64) / 8).astype(np.float32)
    return (integers.reshape(*experts, columns, -1) * steps[..., None]).astype(np.float32).swapaxes(-1, -2)
