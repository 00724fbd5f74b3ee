"""Adapters for other libraries' models. They recognise classes by name, so they import none of those libraries."""
