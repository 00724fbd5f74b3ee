"""Reads and converts safetensors checkpoints. Needs the `models` extra.

Users reach it through `MoE.from_pretrained` and the `paddle-moe-ops` command; its names are not public.
"""

from importlib.util import find_spec

if missing := [name for name in ("safetensors", "huggingface_hub") if not find_spec(name)]:
    raise ImportError(f"checkpoints need the `models` extra; run `pip install {' '.join(missing)}`")
