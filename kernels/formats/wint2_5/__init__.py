"""wint2.5: seven 3-bit windows in each 16 bits. The last 16 hold one window and the group's 13-bit scale."""
