"""Each format's layout, CPU decoder and Triton unpacking. The table is paddle_moe_ops/formats/table.py."""
