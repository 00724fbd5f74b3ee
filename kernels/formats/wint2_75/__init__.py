"""wint2.75: three 4-bit windows in each of 22 bytes. The last holds one window and the group's 4-bit scale.

tail  uint16 [32 columns]: bytes 20 and 21 of the group
"""
