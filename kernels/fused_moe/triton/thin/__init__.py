"""Products of which one size is small: an adapter's rank, or a router's number of experts. Memory sets their pace."""
