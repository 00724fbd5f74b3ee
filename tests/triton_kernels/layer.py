"""The launches of kernels/fused_moe/gpu/forward.cc, in the interpreter. Every buffer starts as NaN."""

from dataclasses import dataclass

import numpy as np

from kernels.fused_moe.triton import (
    activate_kernel,
    combine_kernel,
    decode_product_kernel,
    expand_kernel,
    product_kernel,
    quantize_rows_kernel,
    stage_kernel,
    up_kernel,
)
from paddle_moe_ops import QuantizedWeight
from paddle_moe_ops.ops.fused_moe import ACTIVATIONS
from tests.triton_kernels.interpreter import cdiv, launch, poisoned, sort

STEP = 256


def triton_dtype(dtype):
    return f"fp{8 * np.dtype(dtype).itemsize}"


def is_eight_bit(w):
    return getattr(w, "format", None) == "w8a8"


def stored_sizes(w):
    stored = w._layout
    offsets = dict(tails_offset=stored.tails_offset // 4, columns_offset=stored.columns_offset // 4)
    return dict(expert_words=stored.expert_bytes // 4, groups=stored.groups, **offsets)


def expand(w, dtype, row_starts, first, count):
    _, depth, width = w.shape
    out, data = poisoned((count, depth, width), dtype), w.data.numpy()
    launch(
        expand_kernel.KERNEL, dict(FORMAT=w.op_attribute[0], DTYPE=triton_dtype(dtype), ALIGNED=width % 8 == 0),
        lambda v: (depth // 64 * cdiv(width, v["BLOCK_N"]), count), weights=data, out=out, row_starts=row_starts,
        first_expert=first, width=width, **stored_sizes(w),
    )  # fmt: skip
    return out


@dataclass
class Layer:
    x: np.ndarray
    w1: np.ndarray | QuantizedWeight
    w2: np.ndarray | QuantizedWeight
    topk_weights: np.ndarray
    ids: np.ndarray
    b1: np.ndarray | None = None
    b2: np.ndarray | None = None
    activation: str = "silu"
    tile_rows: int = 16
    decode: bool = False
    splits: int = 1
    narrow: bool = False
    staging_warps: int = 2
    many_rows: bool = False
    smooth_scale: np.ndarray | None = None

    def __post_init__(self):
        self.experts, self.intermediate, self.hidden = self.w2.shape
        self.gated, self.pairs, self.top_k = self.w1.shape[2] != self.intermediate, self.ids.size, self.ids.shape[1]
        aligned = self.hidden % 8 == 0 and self.intermediate % 8 == 0
        self.keys = dict(DTYPE=triton_dtype(self.x.dtype), ALIGNED=aligned)
        self.plain_keys = self.keys | dict(BLOCK_M=max(self.tile_rows, 16))
        self.routing = dict(ids=self.ids, wide_ids=int(self.ids.itemsize == 8), experts=self.experts)
        self.sorted = sort(self.ids, self.experts, self.tile_rows)
        if len(self.x) == 1:
            self.sorted |= dict.fromkeys(["order", "rows", "tiles", "tile_starts"])
        self.early_weights = self.topk_weights if self.x.dtype == np.float16 else None
        self.preactivation = poisoned((self.pairs, self.w1.shape[2]), self.x.dtype)

    def forward(self):
        hidden, staged = poisoned((self.pairs, self.intermediate), self.x.dtype), None
        if self._decodes(self.w1):
            parts = self._decode(self._stage(self.x, None, self.w1), self.w1, self.sorted["order"], self.top_k)
            staged = self._activate(parts, None if self._decodes(self.w2) else hidden)
        else:
            x, x_scales, keys = self._operand(self.x, self.w1, sorted_rows=False)
            for chunk in self.plain_chunks(self.w1):
                launch(
                    up_kernel.KERNEL, self.plain_keys | keys | dict(GATED=self.gated), self._grid(self.w1.shape[2]),
                    x=x, x_scales=x_scales, bias=self.b1, preactivation=self.preactivation, hidden=hidden,
                    top_k=self.top_k, order=self.sorted["order"], depth=self.hidden, width=self.intermediate,
                    activation=ACTIVATIONS.index(self.activation), **chunk,
                )  # fmt: skip
        if not self._decodes(self.w2):
            return self.combine(self.product(hidden, self.w2)[:, None], self.sorted["rows"], self.topk_weights, self.b2)
        staged = staged or self._stage(hidden, self.sorted["order"], self.w2)
        return self.combine(self._decode(staged, self.w2, None, 1), self.sorted["rows"], self.topk_weights, self.b2)

    def plain_chunks(self, w, forward=True):
        """Keywords for each launch of a product. Weights to be expanded are taken two experts at a time."""
        quantized = isinstance(w, QuantizedWeight)
        shared = {name: self.sorted[name] for name in ("tiles", "tile_starts")} | self.routing
        shared |= dict(counter=None, pairs=self.pairs)
        if forward and is_eight_bit(w):
            data, scales_offset = w.data.numpy(), 128 + cdiv(w.shape[2], 32) * 32 * w.shape[1]
            parts = dict(w=data.ravel()[128:], w_scales=data.ravel()[scales_offset:], expert_stride=data.shape[1])
            yield dict(**parts, first_expert=0, end_expert=self.experts, **shared)
            return
        for first in range(0, self.experts, 2 if quantized else self.experts):
            end = min(first + 2, self.experts) if quantized else self.experts
            plain = expand(w, self.x.dtype, self.sorted["row_starts"], first, end - first) if quantized else w
            yield dict(
                w=plain, w_scales=None, expert_stride=plain[0].size, first_expert=first, end_expert=end, **shared
            )

    def product(self, rows, w, transposed=False):
        out = poisoned((self.pairs, w.shape[1 if transposed else 2]), self.x.dtype)
        rows, row_scales, keys = self._operand(rows, None if transposed else w, sorted_rows=True)
        keys |= dict(TRANSPOSED=transposed or row_scales is not None, NARROW=self.narrow)
        for chunk in self.plain_chunks(w, forward=not transposed):
            launch(
                product_kernel.KERNEL, self.plain_keys | keys, self._grid(out.shape[1]), source=rows,
                row_scales=row_scales, out=out, exact_out=None, order=self.sorted["order"],
                topk_weights=None if transposed else self.early_weights, depth=rows.shape[1],
                width=out.shape[1], **chunk,
            )  # fmt: skip
        return out

    def combine(self, parts, rows, topk_weights=None, bias=None):
        y = poisoned(self.x.shape, self.x.dtype)
        launch(
            combine_kernel.KERNEL, self.keys | dict(PARTS=triton_dtype(parts.dtype), SPLIT=parts.shape[1] > 1),
            lambda _: (len(y) * 2,), pieces=2, parts=parts, rows=rows, bias=bias,
            part_weights=topk_weights if self.early_weights is None else None,
            topk_weights=topk_weights, y=y, top_k=self.top_k, splits=parts.shape[1], part_width=parts.shape[2],
            width=self.hidden, **self.routing,
        )  # fmt: skip
        return y

    def _operand(self, rows, w, sorted_rows):
        """The rows as a forward product with w takes them, their scales, and its FORMAT."""
        if not is_eight_bit(w):
            return rows, None, dict(FORMAT=0)
        levels, scales, keys = np.full(rows.shape, 99, np.int8), poisoned(len(rows), "float32"), dict(FORMAT=10)
        routing = dict(order=self.sorted["order"], smooth_scale=self.smooth_scale, **self.routing)
        launch(
            quantize_rows_kernel.KERNEL, self.keys | keys, lambda _: (len(rows),), source=rows, out=levels,
            out_scales=scales, width=rows.shape[1],
            **routing | ({} if sorted_rows else dict(order=None, smooth_scale=None, ids=None)),
        )  # fmt: skip
        return levels, scales, keys

    def _grid(self, columns):
        tiles = self.pairs if self.sorted["tiles"] is None else len(self.sorted["tiles"])
        return lambda v: (tiles * cdiv(columns, v["BLOCK_N"]),)

    def _decodes(self, w):
        return self.decode and isinstance(w, QuantizedWeight) and not is_eight_bit(w)

    def _staging(self, rows, w):
        steps = cdiv(w.shape[1], STEP)
        return dict(staged=poisoned((rows, steps * STEP), "float16"), staged_scales=poisoned((rows, steps), "float32"))

    def _staging_grid(self, staged):
        return lambda v: (len(staged["staged"]) if v["WHOLE_ROWS"] else staged["staged_scales"].size,)

    def _stage(self, source, order, w):
        staged = self._staging(len(source), w)
        launch(
            stage_kernel.KERNEL, dict(DTYPE="fp16", num_warps=self.staging_warps), self._staging_grid(staged),
            topk_weights=None if source is self.x else self.early_weights,
            source=source, order=order, weights=w.data.numpy(), format=w.op_attribute[0], width=w.shape[1], **staged,
        )  # fmt: skip
        return staged

    def _decode(self, staged, w, order, pairs_per_row):
        strips, data, tiles = cdiv(w.shape[2], 32), w.data.numpy(), self.sorted["tiles"]
        steps_each = cdiv(cdiv(w.shape[1], STEP), self.splits)
        splits, max_tiles = cdiv(w.shape[1], STEP * steps_each), self.pairs if tiles is None else len(tiles)
        parts = poisoned((self.pairs, splits, strips * 32), "float32")
        launch(
            decode_product_kernel.KERNEL, dict(FORMAT=w.op_attribute[0], BLOCK_M=8 if self.tile_rows <= 8 else 32),
            lambda _: (cdiv(strips, 4), splits, max_tiles), weights=data, out=parts, tiles=tiles, order=order,
            max_tiles=max_tiles, rows_per_pair=cdiv(2**30, pairs_per_row), strips=strips, splits=splits,
            steps_each=steps_each, out_type=0, **stored_sizes(w), **staged, **self.routing,
        )  # fmt: skip
        return parts

    def _activate(self, parts, hidden):
        staged, staging = self._staging(self.pairs, self.w2), hidden is None
        program = dict(HELD=4) if self.many_rows else dict(num_warps=self.staging_warps if staging else 2)
        keys = dict(DTYPE="fp16", PARTS="fp32", **program)
        launch(
            activate_kernel.KERNEL, keys, self._staging_grid(staged), parts=parts,
            bias=self.b1, preactivation=self.preactivation, hidden=hidden,
            order=self.sorted["order"], pairs=self.pairs, topk_weights=self.early_weights,
            rows_each=3 if self.many_rows else 1, weights=self.w2.data.numpy() if staging else None,
            format=self.w2.op_attribute[0] if staging else 0, splits=parts.shape[1], part_width=parts.shape[2],
            width=self.intermediate, gated=int(self.gated), activation=ACTIVATIONS.index(self.activation),
            **staged, **self.routing,
        )  # fmt: skip
        return staged
