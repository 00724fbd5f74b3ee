"""Builds the one shared library of custom ops. Used by setup.py; not installed."""
