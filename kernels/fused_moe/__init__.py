"""The fused layer."""
