"""Time an MoE block, and its routed part alone, for a shape or for a checkpoint's layer."""

import argparse
from collections.abc import Iterator

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops._paddle.library import cpu_threads
from paddle_moe_ops.cli.device import add_device_argument, use_device
from paddle_moe_ops.cli.models import FOLDER_OR_NAME, add_revision_argument
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.cli.timing import routed_bytes, time_layer
from paddle_moe_ops.formats import FORMATS, K_ORDERS, QuantizedWeight
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.matrices import Weight
from paddle_moe_ops.ops.arguments import integer
from paddle_moe_ops.ops.route import MAX_EXPERTS, MAX_TOP_K
from paddle_moe_ops.quant import quantize

PLAIN = "plain"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("checkpoint", nargs="?", help=FOLDER_OR_NAME)
    subject.add_argument(
        "--shape", nargs=4, type=int, metavar=("H", "I", "E", "K"), help="hidden size, expert width, experts and top k"
    )
    parser.add_argument("--shared", type=int, metavar="WIDTH", help="with --shape: add an unquantised shared expert")
    parser.add_argument("--layer", type=int, help="the checkpoint's layer (default: its first MoE layer)")
    parser.add_argument("--k-order", choices=K_ORDERS, help="for a wint2 checkpoint that does not state its row order")
    parser.add_argument(
        "--format", nargs="+", choices=[PLAIN, *FORMATS], help="default: as stored, or plain and wint2 for a shape"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128], help="default: 1 16 128")
    parser.add_argument("--dtype", choices=FLOATS, help="of tokens and plain weights (default: as stored, or bfloat16)")
    add_revision_argument(parser)
    add_device_argument(parser)


@paddle.no_grad()
def run(options: argparse.Namespace) -> None:
    use_device(options.device)
    counts = [integer("--tokens", count) for count in options.tokens]
    rows = []
    for layer in _random_layers(options) if options.shape else _stored_layers(options):
        formats = " and ".join(dict.fromkeys(getattr(w, "format", layer.dtype) for w in layer.expert_weights()))
        for tokens in counts:
            seconds, flops, bytes_read, block_seconds = time_layer(layer, tokens)
            routed = f"{seconds * 1e6:.1f}", f"{flops / seconds / 1e12:.3f}", f"{bytes_read / seconds / 1e9:.1f}"
            rows.append([formats, size(routed_bytes(layer)), tokens, *routed, f"{block_seconds * 1e6:.1f}"])
    device = paddle.get_device()
    where = f"cpu, {cpu_threads()} threads" if device == "cpu" else f"{device}, as CUDA graphs"
    experts = f"{layer.num_experts} experts of {layer.hidden_size} x {layer.intermediate_size}, top {layer.top_k}"
    if layer.shared is not None:
        experts += f", a shared one of width {layer.shared.expert_tensors()['w2'].shape[1]}"
    print(f"{experts}, {layer.dtype} tokens, on {where}\n")
    print_table(["weights", "size", "tokens", "routed us", "TFLOP/s", "GB/s", "block us"], rows)


def _random_layers(options: argparse.Namespace) -> Iterator[MoE]:
    if options.layer is not None or options.k_order or options.revision:
        raise ValueError("--revision, --layer and --k-order are for a checkpoint, not for --shape")
    hidden, width = integer("H", options.shape[0]), integer("I", options.shape[1])
    count = integer("E", options.shape[2], 1, MAX_EXPERTS)
    top_k, dtype = integer("K", options.shape[3], 1, min(count, MAX_TOP_K)), options.dtype or "bfloat16"
    shapes = {"w1": (count, hidden, 2 * width), "w2": (count, width, hidden)}
    formats = options.format or [PLAIN, "wint2"]
    for format in set(formats) - {PLAIN}:
        for name, shape in shapes.items():
            FORMATS[format].check_shape(shape, name)
    shared = integer("--shared", options.shared or 0, 0)
    dense = {"router.weight": (hidden, count)}
    dense |= {"shared.w1": (hidden, 2 * shared), "shared.w2": (shared, hidden)} if shared else {}
    for format in formats:
        weights = {name: _random_weight(shape, format, dtype) for name, shape in shapes.items()}
        weights |= {name: host.as_tensor(_normal(shape, dtype), paddle.get_device()) for name, shape in dense.items()}
        yield MoE.from_weights(weights, hidden, width, count, top_k, shared_intermediate_size=shared, dtype=dtype)


def _normal(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32) * shape[-2] ** -0.5
    return values.astype(host.numpy_type(dtype))


def _random_weight(shape: tuple[int, int, int], format: str, dtype: str) -> Weight:
    """One expert, repeated: the time does not depend on the values, and encoding them all would take minutes."""
    one = _normal((1, *shape[1:]), dtype)
    stored = one if format == PLAIN else host.as_array(quantize(one, format).data)
    tensor, array = host.zeros((shape[0], *stored.shape[1:]), stored.dtype)
    array[:] = stored
    tensor = host.moved(tensor, paddle.get_device())
    return tensor if format == PLAIN else QuantizedWeight(format, shape, tensor)


def _stored_layers(options: argparse.Namespace) -> Iterator[MoE]:
    from paddle_moe_ops.checkpoint.load import load_layer
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

    if options.shared is not None:
        raise ValueError("--shared is for --shape; a checkpoint's layer has its own shared expert, or none")
    checkpoint = Checkpoint(options.checkpoint, revision=options.revision)
    number = checkpoint.moe_layers[0] if options.layer is None else options.layer
    for format in options.format or [None]:
        stored = StoredLayer(checkpoint, number, keep_quantized=True)
        as_stored = format is None or list(stored.routed.formats.values()) == [format] * 2
        if not as_stored:
            stored.routed = StoredLayer(checkpoint, number, keep_quantized=False).routed
        layer = load_layer(MoE, stored, options.dtype, options.k_order)
        if not as_stored and format != PLAIN:
            layer.adopt_experts({name: quantize(getattr(layer, name), format) for name in ("w1", "w2")})
        yield layer
