"""Time routing and the routed experts, for a shape or for a checkpoint's layer."""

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
from paddle_moe_ops.cli.timing import Experts, Weight, time_experts
from paddle_moe_ops.formats import FORMATS, K_ORDERS, QuantizedWeight
from paddle_moe_ops.nn import MoE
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
    for experts in _random_experts(options) if options.shape else _stored_experts(options):
        for tokens in counts:
            timing = time_experts(experts, tokens)
            rates = (f"{timing.flops / timing.seconds / 1e12:.3f}", f"{timing.bytes_read / timing.seconds / 1e9:.1f}")
            rows.append([experts.formats, size(experts.nbytes), tokens, f"{timing.seconds * 1e6:.1f}", *rates])
    count, width, hidden = experts.w2.shape
    device = paddle.get_device()
    where = f"cpu, {cpu_threads()} threads" if device == "cpu" else f"{device}, as CUDA graphs"
    print(f"{count} experts of {hidden} x {width}, top {experts.top_k}, {experts.dtype} tokens, on {where}\n")
    print_table(["weights", "size", "tokens", "us", "TFLOP/s", "GB/s"], rows)


def _random_experts(options: argparse.Namespace) -> Iterator[Experts]:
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
    for format in formats:
        w1, w2 = (_random_weight(shape, format, dtype) for shape in shapes.values())
        yield Experts(w1, w2, top_k, dtype)


def _random_weight(shape: tuple[int, int, int], format: str, dtype: str) -> Weight:
    """One expert, repeated: the time does not depend on the values, and encoding them all would take minutes."""
    values = np.random.default_rng(0).standard_normal((1, *shape[1:]), np.float32) * shape[1] ** -0.5
    one = values.astype(host.numpy_type(dtype))
    stored = one if format == PLAIN else host.as_array(quantize(one, format).data)
    tensor, array = host.zeros((shape[0], *stored.shape[1:]), stored.dtype)
    array[:] = stored
    tensor = host.moved(tensor, paddle.get_device())
    return tensor if format == PLAIN else QuantizedWeight(format, shape, tensor)


def _stored_experts(options: argparse.Namespace) -> Iterator[Experts]:
    from paddle_moe_ops.checkpoint.load import load_layer
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

    checkpoint = Checkpoint(options.checkpoint, revision=options.revision)
    number = checkpoint.moe_layers[0] if options.layer is None else options.layer
    layer = load_layer(MoE, StoredLayer(checkpoint, number, keep_quantized=True), options.dtype, options.k_order)
    dtype = layer.dtype
    for format in options.format or [None]:
        w1, w2 = (_in_format(weight, format, dtype) for weight in layer.expert_weights())
        yield Experts(w1, w2, layer.top_k, dtype, layer.activation, layer.b1, layer.b2)


def _in_format(weight: Weight, format: str | None, dtype: str) -> Weight:
    if format is None or format == getattr(weight, "format", PLAIN):
        return weight
    values = weight.dequantize(dtype) if isinstance(weight, QuantizedWeight) else weight
    return values if format == PLAIN else quantize(values, format)
