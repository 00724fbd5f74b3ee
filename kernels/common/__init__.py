"""Shared by all operators."""
