"""wint4 and wint8: a word holds 8 neighbouring rows as level + 8, or 4 as level + 128, lowest bits first.

tail     none, or planes [32 columns] of scales and then perhaps one of zero points. The scales are of
         super_scale_type, and are as many as fit: one for the group, or one for each half. Two of 16 bits share an
         element, the first in its low bits, and so do the halves' zero points, which are stored as levels are. A public
         scale for more rows is repeated.
columns  with no tail, the column's scale. Else the smallest power of two in [2^-100, 2^127] that is no less than any of
         the scales' magnitudes, for kernels that keep scales in 16 bits.
"""
