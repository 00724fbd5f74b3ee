"""Runs a function of tensors and its gradient on NumPy arrays, eagerly or as a static graph."""

import tempfile

import numpy as np
import paddle

from paddle_moe_ops._paddle.version import PADDLE_2
from tests.support.tensors import to_numpy, to_tensor

STATIC_MODES = ("full_graph", "sot", "loaded")
MODES = ("eager", *STATIC_MODES)
ALL_FLOATS = ("float32", "float16", "bfloat16", "float64")
# The relative error that one rounding of the result, or a sum in its own precision, stays under.
TOLERANCE = {"float32": 1e-6, "float16": 5e-4, "bfloat16": 4e-3, "float64": 1e-14}


class Call(paddle.nn.Layer):
    """Fixes an operator's trailing arguments. to_static needs a method with its tensors spelled out."""

    def __init__(self, operator, *constants):
        super().__init__()
        self.operator, self.constants = operator, constants


class CallWithOne(Call):
    def forward(self, a):
        return self.operator(a, *self.constants)


class CallWithTwo(Call):
    def forward(self, a, b):
        return self.operator(a, b, *self.constants)


class CallWithThree(Call):
    def forward(self, a, b, c):
        return self.operator(a, b, c, *self.constants)


def in_mode(mode, operator, tensors, *constants):
    """The operator as a function of the tensors. Exported, their first axes are left open."""
    layer = (CallWithOne, CallWithTwo, CallWithThree)[len(tensors) - 1](operator, *constants)
    if mode == "eager":
        return layer
    if mode == "sot":
        # All these layers share a few functions, and SOT gives up on a function after tracing it twenty times.
        from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

        OpcodeExecutorCache().clear()
    if mode != "loaded":
        return paddle.jit.to_static(layer, full_graph=mode == "full_graph")
    shapes = [[None, *tensor.shape[1:]] if tensor.shape else [] for tensor in tensors]
    specs = [
        paddle.static.InputSpec(shape, tensor.dtype, stop_gradient=tensor.stop_gradient)
        for shape, tensor in zip(shapes, tensors, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(layer, f"{folder}/model", specs)
        loaded = paddle.jit.load(f"{folder}/model")
    return loaded if all(tensor.stop_gradient for tensor in tensors) else fine_tuning(loaded)


def fine_tuning(loaded):
    """Paddle 2 records a loaded layer's backward pass, but leaves stop_gradient set on its outputs."""

    def clear_stop_gradient(layer, inputs, outputs):
        for output in paddle.utils.flatten(outputs):
            output.stop_gradient = not output.is_floating_point()

    loaded.train()
    if PADDLE_2:
        loaded.register_forward_post_hook(clear_stop_gradient)
    return loaded


def soil_free_memory(*arrays):
    """Leave NaNs where the next outputs of these sizes are likely to be allocated."""
    soiled = [to_tensor(np.full(array.nbytes, 255, np.uint8)) for array in arrays if array is not None]
    del soiled


def differentiate(operator, arrays, cotangents, *constants, wanted=None, mode="eager"):
    """Return the outputs, and the gradients of the wanted arrays (by default all but the integer ones).

    An output whose cotangent is None or missing is left unused.
    """
    wanted = wanted or [at for at, array in enumerate(arrays) if array.dtype.kind != "i"]
    tensors = [to_tensor(array, stop_gradient=at not in wanted) for at, array in enumerate(arrays)]
    function = in_mode(mode, operator, tensors, *constants)
    soil_free_memory(*cotangents)
    outputs = function(*tensors)
    outputs = [outputs] if isinstance(outputs, paddle.Tensor) else list(outputs)
    used = [at for at, cotangent in enumerate(cotangents) if cotangent is not None]
    incoming = [to_tensor(cotangents[at]) for at in used]
    soil_free_memory(*arrays)
    gradients = paddle.grad([outputs[at] for at in used], [tensors[at] for at in wanted], incoming)
    return [to_numpy(output) for output in outputs], [to_numpy(gradient) for gradient in gradients]


def finite_differences(operator, arrays, cotangents, *constants, of, step=2**-12):
    """The gradient of one array by central differences of the operator itself."""

    def loss(position, change):
        moved = [array.copy() for array in arrays]
        moved[of][position] += change
        outputs = operator(*map(to_tensor, moved), *constants)
        outputs = [outputs] if isinstance(outputs, paddle.Tensor) else outputs
        pairs = zip(outputs, cotangents, strict=False)
        return sum((to_numpy(output).astype(np.float64) * cotangent).sum() for output, cotangent in pairs)

    slopes = [(loss(at, step) - loss(at, -step)) / (2 * step) for at in np.ndindex(arrays[of].shape)]
    return np.reshape(slopes, arrays[of].shape)


def misaligned(array):
    """A contiguous tensor that starts one element into its allocation."""
    whole = to_tensor(np.concatenate([array.ravel()[:1], array.ravel()]))
    tensor = whole._slice(1, array.size + 1).reshape(list(array.shape))
    assert tensor.data_ptr() % 16 == array.itemsize % 16
    return tensor
