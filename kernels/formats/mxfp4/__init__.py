"""mxfp4: a word holds 8 neighbouring rows as e2m1, lowest bits first.

tail     [32 columns][2]: the e8m0 scales of the group's halves, none of them NaN
columns  a power of two that bounds the column's scales, as in ../integers
"""
