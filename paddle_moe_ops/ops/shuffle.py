"""Weights in the order of paddle.nn.quant.weight_quantize, moved into the stored layout on their own device."""

import weakref

import paddle

from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.ops.arguments import constant

# By the id of a live qweight: what its result was made from, and that result.
_results: dict[int, tuple[object, paddle.Tensor]] = {}


def shuffled(qweight: paddle.Tensor, scale: paddle.Tensor, op_attribute: list[int]) -> paddle.Tensor:
    """The `data` of the QuantizedWeight with this `op_attribute`. In eager mode it is kept while `qweight` lives."""
    inputs = constant(qweight), constant(scale)
    if not paddle.in_dynamic_mode():
        return call("pmo_shuffle", *inputs, None, *op_attribute, [])[0]
    key, source = id(qweight), (qweight.inplace_version, qweight.data_ptr(), scale.dtype, op_attribute)
    earlier_source, earlier = _results.get(key, (None, None))
    (data,) = call("pmo_shuffle", *inputs, earlier if earlier_source == source else None, *op_attribute, [])
    if earlier is None:
        weakref.finalize(qweight, _results.pop, key, None)
    _results[key] = source, data
    return data
