"""wint2.5: seven weights in each 16 bits."""

from paddle_moe_ops.formats.windows import WindowsFormat


class Wint2_5(WindowsFormat):
    qweight_type, shifts, window_bits = "int16", (13, 11, 9, 6, 4, 2, 0), 3


FORMAT = Wint2_5
