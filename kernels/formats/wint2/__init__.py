"""wint2: a byte becomes a code through its column's code_scale and code_zp, and four 6-bit windows of that are weights.

tail     the groups' 4-bit scales, column c in byte c / 2, even columns in the low nibble
columns  super_scale, then code_scale and code_zp
"""
