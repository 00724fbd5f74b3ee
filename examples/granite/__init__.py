"""Granite 3.1 1B-A400M on pmo.nn.MoE. See docs/granite.md."""
