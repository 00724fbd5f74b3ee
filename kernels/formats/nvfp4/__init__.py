"""nvfp4: a word holds 8 neighbouring rows as e2m1, lowest bits first.

tail     [32 columns][4]: the e4m3 scales of the group's quarters, none of them negative or NaN
columns  global_scale
"""
