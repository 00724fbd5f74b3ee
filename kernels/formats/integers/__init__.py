"""wint4 and wint8: a word holds 8 neighbouring rows as level + 8, or 4 as level + 128, lowest bits first.

tail     none, or the group's scale [32 columns], in 16 bits (of super_scale_type) or float32. With group_size 128,
         both groups of 64 rows hold it.
columns  the column's scale. With group scales, the smallest power of two in [2^-100, 2^127] that is no less than any of
         their magnitudes, for kernels that keep scales in 16 bits.
"""
