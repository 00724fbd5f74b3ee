"""One file an operator: argument checks, then one call."""
