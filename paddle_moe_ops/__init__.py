"""Fast Mixture-of-Experts operators for PaddlePaddle."""
