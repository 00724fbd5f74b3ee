"""fp8_block, as in DeepSeek-V3: e4m3 weights, with a float32 scale for each block of 128 columns by 128 rows.

Smaller blocks hold what is cut or joined off that grid, and what other tools scale by column.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paddle_moe_ops.formats import e4m3
from paddle_moe_ops.formats.arrays import Packed, as_floats, require_finite
from paddle_moe_ops.formats.base import Shapes
from paddle_moe_ops.formats.by_column import ByColumnFormat
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.rounded import normaliser, reduce_groups
from paddle_moe_ops.formats.table import GROUP_ROWS, STRIP_COLUMNS, StoredFormat


class Block(NamedTuple):
    columns: int
    rows: int

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of `scale`. Blocks at the edges may be partial."""
        return -(-columns // self.columns), -(-rows // self.rows)


BLOCKS = (Block(128, 128), Block(64, 64), Block(1, 128), Block(1, 64))  # largest first


class Fp8Block(ByColumnFormat):
    qweight_type, byte_levels = e4m3.TYPE, e4m3.VALUES[:, None]
    column_names, group_sizes, features = (), (None, BLOCKS[0].rows), ("record_scale_bits",)

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> Shapes:
        experts, rows, columns = shape
        return {"qweight": (experts, columns, rows), "scale": (experts, *BLOCKS[0].grid(rows, columns))}

    def accepted_shapes(self, rows: int, columns: int) -> dict[str, list[tuple[int, ...]]]:
        return {"qweight": [(columns, rows)], "scale": [*dict.fromkeys(block.grid(rows, columns) for block in BLOCKS)]}

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        return as_floats(array, name) if name == "scale" else super().typed(name, array)

    def _agreed(self, shape: tuple[int, int, int], arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        allowed = [[shape[0], *grid] for grid in self.accepted_shapes(*shape[1:])["scale"]]
        if list(arrays["scale"].shape) not in allowed:
            raise ValueError(
                f"scale has shape {list(arrays['scale'].shape)} but must be {' or '.join(map(str, allowed))}, "
                f"as qweight holds a {self.name} weight of shape {list(shape)}"
            )
        return shape, arrays

    # Encoding

    def fit_scales(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        largest = reduce_groups(np.maximum, np.abs(matrix.astype(np.float32)), BLOCKS[0].rows).T
        return {"scale": np.maximum.reduceat(largest, range(0, len(largest), BLOCKS[0].columns)) / e4m3.LARGEST}

    def steps(self, packed: Packed, rows: int, columns: int) -> np.ndarray:
        return _in_blocks(packed["scale"], rows, columns, BLOCKS[-1]).T.astype(np.float32)

    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        return e4m3.nearest(ratios)

    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        return levels.T.copy()

    # The stored bytes

    def form_for(self, packed: Packed) -> StoredFormat:
        by_column = self._block(packed).columns == 1
        return next(form for form in self.forms if bool(form.scale_bits) == by_column)

    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        e4m3.require_numbers(packed["qweight"], "qweight", expert)
        require_finite(packed["scale"], "scale", expert)
        layout.write_header(stored, packed["scale"].dtype, group_size=self._block(packed).rows)
        layout.write_columns(stored, packed["qweight"])
        steps = self.steps(packed, layout.rows, layout.columns)
        layout.column_floats(stored)[0] = normaliser(steps)
        if layout.form.scale_bits:
            layout.write_planes(stored, [steps])
        else:
            layout.tails(stored, np.float32)[:, :, 0, 0] = steps[:, ::STRIP_COLUMNS].T

    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        header = layout.read_header(stored)
        if layout.form.scale_bits:
            by_group = layout.read_planes(stored)[0].T.view(np.float32)
        else:
            by_group = layout.tails(stored, np.float32)[:: header.group_size // STRIP_COLUMNS, :, 0, 0]
        scale = by_group[:, :: header.group_size // GROUP_ROWS].astype(header.scale_type)
        return {"qweight": layout.read_columns(stored).view(self.qweight_type), "scale": scale}

    # Shards

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        finest = _in_blocks(packed["scale"], *self.shape_of(packed), BLOCKS[-1])
        piece = super().cut({**packed, "scale": finest}, rows, columns)
        column_edges = [*(run.start for run in columns), *map(len, columns[:-1])]
        block = _largest_block([self._block(packed)], [rows.start], column_edges)
        return piece | {"scale": piece["scale"][:: block.columns, :: block.rows // GROUP_ROWS]}

    def _stack_columns(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        edges = [self.shape_of(piece)[1] for piece in pieces[:-1]]
        return super()._stack_columns(name, self._on_one_grid(pieces, [], edges))

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        edges = [self.shape_of(piece)[0] for piece in pieces[:-1]]
        return super()._stack_rows(name, self._on_one_grid(pieces, edges, []))

    def _on_one_grid(self, pieces: Sequence[Packed], row_edges: list[int], column_edges: list[int]) -> list[Packed]:
        block = _largest_block(map(self._block, pieces), row_edges, column_edges)
        return [{**piece, "scale": _in_blocks(piece["scale"], *self.shape_of(piece), block)} for piece in pieces]

    def _block(self, packed: Packed) -> Block:
        return _block_of(packed["scale"], *self.shape_of(packed))


FORMAT = Fp8Block


def _block_of(scale: np.ndarray, rows: int, columns: int) -> Block:
    return next(block for block in BLOCKS if block.grid(rows, columns) == scale.shape)


def _largest_block(held: Iterable[Block], row_edges: Sequence[int], column_edges: Sequence[int]) -> Block:
    """One that divides those held, and whose grid has all these edges."""
    widths, heights = zip(*held, strict=True)
    columns, rows = np.gcd.reduce([*widths, *column_edges]), np.gcd.reduce([*heights, *row_edges])
    return next(block for block in BLOCKS if not columns % block.columns and not rows % block.rows)


def _in_blocks(scale: np.ndarray, rows: int, columns: int, block: Block) -> np.ndarray:
    """The same scales, for blocks that are no larger."""
    held, (across, down) = _block_of(scale, rows, columns), block.grid(rows, columns)
    return scale.repeat(held.columns // block.columns, 0).repeat(held.rows // block.rows, 1)[:across, :down]
