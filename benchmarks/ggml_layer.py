"""llama.cpp's MoE layer from logits, on the CPU, with its weights repacked where it can do that."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ggml_types import GgmlType
from benchmarks.shapes import Shape
from paddle_moe_ops import reference

TOLERANCE = 3e-2  # it rounds tokens and activations to 8 bits
_F32, _I32 = 0, 26


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("only_descriptions", c_bool))


class _TensorStart(ctypes.Structure):
    _fields_ = (("type", c_int), ("buffer", c_void_p))


class _Ggml:
    """Its functions without their prefix. Each argument fits a 64-bit register, and each result is a pointer."""

    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml.so"))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self._library[f"ggml_{name}"]
        function.restype = c_void_p
        return lambda *arguments: function(*(c_int64(each) if isinstance(each, int) else each for each in arguments))

    def context(self) -> int:
        return int(self.init(_ContextOptions(4 << 20, None, True)))

    def fill(self, tensor: int, values: np.ndarray) -> None:
        self.backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)


class GgmlLayers:
    """Copies of one layer that together take `total_bytes`. Encoding is slow, so its experts are all alike."""

    def __init__(self, folder: Path, type_name: str, shape: Shape, threads: int, total_bytes: int) -> None:
        self._ggml = ggml = _Ggml(folder)
        self._shape, self._type = shape, GgmlType(folder / "libggml-base.so", type_name)
        self._device = ggml.backend_dev_by_type(0)
        self._backend = ggml.backend_dev_init(self._device, None)
        self._extension(b"ggml_backend_set_n_threads", None, c_void_p, c_int)(self._backend, threads)

        rng, context = np.random.default_rng(0), ggml.context()
        sizes = [(2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)]
        blocks = [self._type.encode(rng.standard_normal(size) / size[1] ** 0.5, np.ones(size[1])) for size in sizes]
        self._matrices = [self._type.decode(*each).T[None] for each in zip(blocks, sizes, strict=True)]
        self._layers = [
            [ggml.new_tensor_3d(context, self._type.id, *size[::-1], shape.experts) for size in sizes]
            for _ in range(1 + total_bytes // (shape.experts * sum(map(len, blocks))))
        ]
        self._buffers = [ggml.backend_alloc_ctx_tensors_from_buft(context, self._fastest_buffer_type())]
        for layer in self._layers:
            for tensor, expert in zip(layer, blocks, strict=True):
                ggml.fill(tensor, np.tile(expert, shape.experts))

    def __del__(self) -> None:
        for buffer in getattr(self, "_buffers", ()):
            self._ggml.backend_buffer_free(buffer)

    def turn(self, tokens: int) -> list[Callable[[], object]]:
        """Calls that go round the copies, each with its own routing. The last is checked."""
        ggml, rng = self._ggml, np.random.default_rng(tokens)
        x = rng.standard_normal((tokens, self._shape.hidden), np.float32)
        calls: list[Callable[[], object]] = []
        for layer in self._layers * (4 if tokens == 1 else 1):
            graph, result = self._graph(layer, x, rng.standard_normal((tokens, self._shape.experts), np.float32))
            calls.append(partial(ggml.backend_graph_compute, self._backend, graph))
        calls[-1]()
        ggml.backend_tensor_get(result, (found := np.empty_like(x)).ctypes.data, 0, x.nbytes)
        expected = reference.fused_moe(x, *self._matrices, np.ones((tokens, 1)), np.zeros((tokens, 1), int))
        if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) <= TOLERANCE:
            raise AssertionError(f"llama.cpp's result differs from the reference by {error:.2g}")
        return calls

    def _graph(self, layer: list[int], x: np.ndarray, logits: np.ndarray) -> tuple[int, int]:
        ggml, context, tokens = self._ggml, self._ggml.context(), len(x)
        _, hidden, _, experts, top_k = self._shape
        inputs = (
            ggml.new_tensor_3d(context, _F32, hidden, 1, tokens),
            ggml.new_tensor_2d(context, _F32, experts, tokens),
        )
        ids = ggml.argsort_top_k(context, inputs[1], top_k)
        chosen = ggml.get_rows(context, ggml.reshape_3d(context, inputs[1], 1, experts, tokens), ids)
        weights = ggml.soft_max(context, ggml.reshape_2d(context, chosen, top_k, tokens))
        activations = ggml.swiglu(context, ggml.mul_mat_id(context, layer[0], inputs[0], ids))
        parts = ggml.mul_mat_id(context, layer[1], activations, ids)
        parts = ggml.mul(context, parts, ggml.reshape_3d(context, weights, 1, top_k, tokens))
        result, *rest = (
            ggml.view_2d(context, parts, hidden, tokens, 4 * hidden * top_k, 4 * hidden * slot) for slot in range(top_k)
        )
        for part in rest:
            result = ggml.add(context, result, part)
        ggml.build_forward_expand(graph := ggml.new_graph(context), result)
        self._buffers.append(ggml.backend_alloc_ctx_tensors(context, self._backend))
        for tensor, values in zip(inputs, (x, logits), strict=True):
            ggml.fill(tensor, values)
        return graph, result

    def _fastest_buffer_type(self) -> int:
        """The first extra one, such as AMX's or the repacking one, that can multiply these weights."""
        ggml, context, (_, hidden, width, experts, top_k) = self._ggml, self._ggml.context(), self._shape
        extras = self._extension(b"ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(self._device)
        for kind in itertools.takewhile(bool, extras):
            weights = ggml.new_tensor_3d(context, self._type.id, hidden, width, experts)
            _TensorStart.from_address(weights).buffer = ggml.backend_buft_alloc_buffer(kind, 0)
            rows = ggml.new_tensor_3d(context, _F32, hidden, top_k, 512)
            product = ggml.mul_mat_id(context, weights, rows, ggml.new_tensor_2d(context, _I32, top_k, 512))
            if (ggml.backend_dev_supports_op(self._device, product) or 0) & 1:
                return int(kind)
        return int(ggml.backend_get_default_buffer_type(self._backend))

    def _extension(self, name: bytes, *signature: Any) -> Callable[..., Any]:
        registry = self._ggml.backend_dev_backend_reg(self._device)
        return CFUNCTYPE(*signature)(self._ggml.backend_reg_get_proc_address(registry, name))
