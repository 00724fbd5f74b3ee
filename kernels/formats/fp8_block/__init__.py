"""fp8_block: a word holds 4 neighbouring rows as e4m3, none of them NaN, lowest bits first.

tail     float32: the scale of the whole record, or [32 columns]. A public scale for more weights is repeated.
columns  a power of two that bounds the column's scales, as in ../integers
"""
