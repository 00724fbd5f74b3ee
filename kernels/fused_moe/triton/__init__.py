"""The fused layer's Triton kernels."""
