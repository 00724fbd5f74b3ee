"""The stored forms of a quantised weight, a row each. kernels/formats/layout.h says where their parts lie.

The build loads this file by itself and renders it into C++ and Triton, so it imports nothing of ours or Paddle's.
"""

from dataclasses import dataclass
from functools import partial

LAYOUT_VERSION = 1
GROUP_ROWS = 64  # a column is stored in groups of this many weights
STRIP_COLUMNS = 32  # a record is one group of this many neighbouring columns

# The trellis formats, which docs/trellis.md specifies.
TRELLIS_SIGNS = 0x9E3779B97F4A7C15  # bit i is set if the rotation negates row i of each group
TRELLIS_LEVEL_MASK = 0x8FF0  # the bits of a hash's half that make a float16
TRELLIS_GAINS = (4, 4, 4, 6, 10, 24)  # by a group's leading zero bits; the last is for any more


@dataclass(frozen=True)
class StoredFormat:
    id: int  # stored in files and graphs: never reuse one
    key: str  # its name in C++
    name: str  # what users call it; rows that differ only in their scales share one
    decoder: str  # its module here and its folder under kernels/formats; each refuses a row that it cannot read
    words: int  # 32-bit words for a column's group
    # A record's tail holds these bits for each column.
    spare_bits: int = 0  # of the group, beyond its words
    scale_bits: int = 0  # the group's scale, or those of its parts
    zero_point_bits: int = 0  # those of the group's two halves
    record_scale_bits: int = 0  # or else the tail is one scale for all its columns
    group_sizes: tuple[int, ...] = (0,)  # what its header may give as the rows that share a public scale
    column_floats: int = 1  # float32 values for a whole column, the first of which scales it
    rotation: int = 0  # the length of the Hadamard transform along K that the weights have been through
    window_bits: int = 0  # of a trellis: a pair of weights is a hash of so many bits
    multiplier: int = 0  # that hash
    operand: str = ""  # "i8" or "fp8e4nv": the other operand is quantised to this, and nothing is dequantised
    min_arch: int = 80  # the oldest GPU that can multiply it

    @property
    def tail_bytes(self) -> int:
        column_bits = self.spare_bits + self.scale_bits + self.zero_point_bits
        return (column_bits * STRIP_COLUMNS + self.record_scale_bits) // 8

    @property
    def planes(self) -> tuple[int, ...]:
        """A tail is so many arrays with an element for each column, of these bits."""
        words, rest = divmod(self.scale_bits, 32)
        return tuple(filter(None, (self.spare_bits, *[32] * words, rest, self.zero_point_bits)))


_wint4 = partial(StoredFormat, name="wint4", decoder="integers", words=8)
_wint8 = partial(StoredFormat, name="wint8", decoder="integers", words=16)
_fp8_block = partial(StoredFormat, name="fp8_block", decoder="fp8_block", words=16, group_sizes=(64, 128))

STORED_FORMATS = (
    StoredFormat(1, "Wint2", "wint2", "wint2", words=4, scale_bits=4, column_floats=3),
    StoredFormat(2, "Wint2_5", "wint2.5", "wint2_5", words=5),
    StoredFormat(3, "Wint2_75", "wint2.75", "wint2_75", words=5, spare_bits=16),
    _wint4(4, "Wint4"),
    _wint4(5, "Wint4Scales16", scale_bits=16, group_sizes=(64, 128)),
    _wint4(6, "Wint4Scales32", scale_bits=32, group_sizes=(32, 64, 128)),
    _wint8(7, "Wint8"),
    _wint8(8, "Wint8Scales16", scale_bits=16, group_sizes=(64, 128)),
    _wint8(9, "Wint8Scales32", scale_bits=32, group_sizes=(32, 64, 128)),
    StoredFormat(10, "W8a8", "w8a8", "bytes", words=16, operand="i8"),
    StoredFormat(11, "Fp8", "fp8", "bytes", words=16, operand="fp8e4nv", min_arch=89),
    StoredFormat(12, "Trellis2", "trellis2", "trellis", words=4, rotation=64, window_bits=12, multiplier=0x4982123D),
    StoredFormat(
        13, "Trellis2_5", "trellis2.5", "trellis", words=5, rotation=64, window_bits=12, multiplier=0xC17CF502
    ),
    StoredFormat(14, "Trellis3", "trellis3", "trellis", words=6, rotation=64, window_bits=12, multiplier=0xD431A046),
    StoredFormat(15, "Trellis4", "trellis4", "trellis", words=8, rotation=64, window_bits=13, multiplier=0x8B19B2BE),
    _wint4(16, "Wint4Zeros16", scale_bits=16, zero_point_bits=8, group_sizes=(0, 64, 128)),
    _wint4(17, "Wint4Zeros32", scale_bits=32, zero_point_bits=8, group_sizes=(0, 32, 64, 128)),
    _wint4(18, "Wint4Zeros64", scale_bits=64, zero_point_bits=8, group_sizes=(32,)),
    _wint8(19, "Wint8Zeros32", scale_bits=32, zero_point_bits=16, group_sizes=(0, 32, 64, 128)),
    _wint8(20, "Wint8Zeros64", scale_bits=64, zero_point_bits=16, group_sizes=(32,)),
    StoredFormat(21, "Mxfp4", "mxfp4", "mxfp4", words=8, scale_bits=16, group_sizes=(32,)),
    StoredFormat(22, "Nvfp4", "nvfp4", "nvfp4", words=8, scale_bits=32, group_sizes=(16,)),
    _fp8_block(23, "Fp8Blocks", record_scale_bits=32),
    _fp8_block(24, "Fp8Groups", scale_bits=32),
)
