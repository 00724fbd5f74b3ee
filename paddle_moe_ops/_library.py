"""Loads the built library and calls its ops. The only module that tells Paddle's versions apart."""

import warnings
from pathlib import Path

import paddle


def _load() -> None:
    tag = f"{paddle.__version__}-{'cuda' if paddle.is_compiled_with_cuda() else 'cpu'}"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*ccache.*")
        from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

        load_op_meta_info_and_register_op(str(Path(__file__).with_name(f"libops-{tag}.so")))


_load()
