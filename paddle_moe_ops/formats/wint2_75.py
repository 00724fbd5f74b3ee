"""wint2.75: three weights in each byte."""

from paddle_moe_ops.formats.windows import WindowsFormat


class Wint2_75(WindowsFormat):
    qweight_type, shifts, window_bits = "int8", (4, 2, 0), 4


FORMAT = Wint2_75
