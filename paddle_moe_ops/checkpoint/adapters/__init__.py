"""LoRA adapters in files: PEFT's, which are read and written, and PaddleFormers', which are read."""
