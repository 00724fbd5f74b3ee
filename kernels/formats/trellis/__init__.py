"""trellis2 to trellis4: a group's words are one cyclic stream, whose 32 windows are each hashed to two levels.

The levels are those of the group's rotated weights. docs/trellis.md has the arithmetic.

columns  the column's scale
"""
