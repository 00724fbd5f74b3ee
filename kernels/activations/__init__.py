"""The activations' device functions. The table is paddle_moe_ops/ops/activations.py."""
