"""The formats of quantised weights."""
