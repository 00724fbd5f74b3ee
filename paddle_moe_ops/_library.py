"""Loads the built library and calls its ops. The only module that tells Paddle's versions apart."""

import ctypes
import functools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from types import SimpleNamespace
from typing import Any, TypeVar

import paddle
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension import extension_utils

from paddle_moe_ops._exit import callers

_Function = TypeVar("_Function", bound=Callable[..., Any])
PADDLE_2 = paddle.__version__.startswith("2.")
HAS_SOT = not PADDLE_2 or sys.version_info < (3, 12)  # else to_static always makes a full graph
# Under any other, the dispatcher may do something for an op that a direct call would leave out.
DIRECT_CALLS = paddle.__version__.startswith(("2.6.", "3.3."))
_run_eagerly = core.eager._run_custom_op if PADDLE_2 else paddle._C_ops._run_custom_op
_ABSENT = SimpleNamespace(stop_gradient=True)
_REBUILD = "reinstall it beside this Paddle with `pip install --force-reinstall --no-deps --no-cache-dir <its source>`"

# What stands for a tensor in eager mode and in each kind of static graph.
TENSOR_TYPES: tuple[type, ...] = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def _load(folder: Path) -> Path:
    tag = f"{paddle.__version__}-{'cuda' if paddle.is_compiled_with_cuda() else 'cpu'}"
    library = folder / f"libops-{tag}.so"
    if not library.exists():
        others = " and ".join(sorted(path.stem.removeprefix("libops-") for path in folder.glob("libops-*.so")))
        if others:
            raise ImportError(f"paddle_moe_ops was built for Paddle {others} but this is Paddle {tag}; {_REBUILD}.")
        raise ImportError(f"paddle_moe_ops has no compiled library in {folder}; run `pip install -e .` in its source.")
    try:
        extension_utils.load_op_meta_info_and_register_op(str(library))
        if not PADDLE_2:
            ctypes.CDLL(str(library)).pmo_attach_symbolic_shapes()
    except (RuntimeError, OSError, AttributeError) as error:
        raise ImportError(f"paddle_moe_ops cannot load {library} into Paddle {tag}; {_REBUILD}.") from error
    return library


_LIBRARY = _load(Path(__file__).parent)


def traced_whole(function: _Function) -> _Function:
    """Make to_static record a function of tensors and plain values as one step, where SOT would break the graph."""
    if PADDLE_2:  # whose SOT aborts on a graph that holds a custom op
        return eager_under_sot(function)
    from paddle.jit.marker import unified

    return unified(function)


def eager_under_sot(function: _Function) -> _Function:
    """Make SOT break the graph and run a function eagerly. A full graph records it as one step."""
    if not HAS_SOT:
        return paddle.jit.not_to_static(function)
    from paddle.jit.sot.utils import no_eval_frame

    # After the break, SOT would trace the function's own frame.
    shielded: Any = functools.wraps(function)(no_eval_frame(function))
    if not PADDLE_2:
        from paddle.jit.marker import force_dynamic

        shielded = force_dynamic(shielded)
    return paddle.jit.not_to_static(shielded)


def _with_gradient_slot(value: Any) -> paddle.Tensor:
    if not value.stop_gradient:
        return value
    if value is _ABSENT:
        stand_in = paddle.empty([0])
    else:  # detach has no bfloat16 kernel
        stand_in = value.reshape([0] * value.ndim) if value.dtype == paddle.bfloat16 else value.detach()
    stand_in.stop_gradient = stand_in.persistable = False
    return stand_in


def _append_to_program(name: str, arguments: tuple[Any, ...]) -> list[paddle.Tensor]:
    input_names, attribute_names, output_names = extension_utils.parse_op_info(name)
    helper = LayerHelper(name)
    inputs = {key: value for key, value in zip(input_names, arguments, strict=False) if value is not None}
    if _exporting():  # the file keeps no stop_gradient, so only the absent inputs would lack a slot
        inputs = {key: _with_gradient_slot(value) if value is _ABSENT else value for key, value in inputs.items()}
    elif all(value.stop_gradient for value in inputs.values()):
        inputs = {key: value for key, value in inputs.items() if value is not _ABSENT}
    else:  # a Program can differentiate a custom op only with respect to all its inputs
        inputs = {key: _with_gradient_slot(value) for key, value in inputs.items()}
    attributes = dict(zip(attribute_names, arguments[len(input_names) :], strict=True))
    outputs = {key: helper.create_variable_for_type_inference("float32") for key in output_names}
    helper.append_op(type=name, inputs=inputs, outputs=outputs, attrs=attributes)
    return list(outputs.values())


def _require_dense(name: str, arguments: tuple[Any, ...]) -> None:
    """The dispatcher would crash on any other kind of tensor."""
    for value in arguments:
        if isinstance(value, paddle.Tensor) and (value.is_dist() or value.is_sparse() or value.is_selected_rows()):
            remedy = (
                "a distributed tensor; give it paddle.distributed.unshard_dtensor(tensor), and to spread experts over "
                "devices use paddle_moe_ops.distributed.shard"
                if value.is_dist()
                else "a sparse tensor; give it tensor.to_dense()"
            )
            raise TypeError(f"{name.removeprefix('pmo_')} cannot take {remedy}")


@traced_whole
def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run or record an op, given all its inputs and then all its attributes, and return all its outputs.

    Paddle aborts on a missing argument or an attribute of another Python type, so callers coerce them first.
    """
    if not paddle.in_dynamic_mode():
        return _append_to_program(name, arguments) if PADDLE_2 else paddle._C_ops._run_custom_op(name, *arguments)
    callers.add(get_ident())
    _require_dense(name, arguments)
    if paddle.is_grad_enabled():
        return _run_eagerly(name, *arguments)
    # Custom ops ignore no_grad: they would keep their inputs, and give results that ask for a gradient.
    return _run_eagerly(name, *[a if getattr(a, "stop_gradient", True) else a.detach() for a in arguments])


@functools.cache
def _direct_call(name: str) -> Callable[..., list[paddle.Tensor]]:
    try:
        return ctypes.PYFUNCTYPE(ctypes.py_object)((f"{name}_function", ctypes.PyDLL(str(_LIBRARY))))()
    except AttributeError as error:
        raise ImportError(f"{_LIBRARY} is older than paddle_moe_ops' Python; {_REBUILD}.") from error


def call_directly(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """Run an op with no gradient and no dispatcher, or give []. It must export that: see direct_call.h."""
    callers.add(get_ident())
    return _direct_call(name)(*arguments) if DIRECT_CALLS and paddle.in_dynamic_mode() else []


@traced_whole
def call_for_results(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """A quicker `call`, for when no gradient is wanted."""
    return call_directly(name, *arguments) or call(name, *arguments)


def call_without_gradient(name: str, *arguments: Any) -> list[paddle.Tensor]:
    """`call` for an op that has none. A Program would look for it, whatever stop_gradient says."""
    results = call(name, *arguments)
    return [result.detach() for result in results] if PADDLE_2 and not paddle.in_dynamic_mode() else results


@functools.cache
def _empty() -> paddle.Tensor:
    return paddle.empty([0], "float32")


def absent(like: paddle.Tensor) -> Any:
    """What to pass for an optional input that has a gradient: a graph that omits it cannot be differentiated."""
    if paddle.in_dynamic_mode():
        # Paddle 2 crashes on None under saved_tensors_hooks, which recompute uses.
        return _empty() if PADDLE_2 and paddle.is_grad_enabled() else None
    # In a graph, paddle.empty logs a warning about an `out` argument that it passes itself.
    return _ABSENT if PADDLE_2 else paddle._C_ops.empty([0], like.dtype, framework._current_expected_place())


def full_like(tensor: paddle.Tensor, value: float, dtype: paddle.dtype) -> paddle.Tensor:
    """In a graph, paddle.full_like asks for the tensor's place, and warns that it has none."""
    if PADDLE_2 or paddle.in_dynamic_mode():
        return paddle.full_like(tensor, value, dtype)
    return paddle._C_ops.full_like(tensor, value, dtype, framework._current_expected_place())


def wanted_gradients(*inputs: paddle.Tensor | None) -> int:
    """A bit for each input, lowest first, that a backward pass will need; none under no_grad or in an export."""
    if not paddle.is_grad_enabled() or (not paddle.in_dynamic_mode() and _exporting()):
        return 0
    bits = 0
    for tensor in reversed(inputs):
        bits = 2 * bits + (tensor is not None and not tensor.stop_gradient)
    return bits


def export_options(x: paddle.Tensor) -> list[int]:
    """The options of an op whose result has x's dtype: see RequireExportedDtype in kernels/common/paddle/checks.h."""
    if paddle.in_dynamic_mode() or x.dtype not in (paddle.float16, paddle.bfloat16) or not _exporting():
        return []
    return [16]


def _exporting() -> bool:
    # jit.save traces exactly as training does, and sets no flag.
    stack = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return ("paddle.jit.api", "save") in stack


def amp_settings() -> Any:
    """What holds auto_cast's `_amp_level` and `_amp_dtype`. None while Paddle 2 traces: it casts a graph later."""
    return framework._dygraph_tracer() if PADDLE_2 else core._get_amp_attrs()


def amp_black_list() -> set[str]:
    _, names = framework._dygraph_tracer()._get_amp_op_list() if PADDLE_2 else core._get_amp_op_list()
    return names


def too_empty(tensor: paddle.Tensor) -> bool:
    """Whether Paddle's own operators would refuse this tensor for having no elements, as Paddle 2's do."""
    return PADDLE_2 and 0 in tensor.shape


def library_path() -> Path:
    return _LIBRARY


def cpu_instructions() -> str:
    """The instruction set that the CPU kernels use: the processor's best, capped by PADDLE_MOE_OPS_ISA."""
    number: int = ctypes.CDLL(str(_LIBRARY)).pmo_best_isa()
    if number < 0:
        raise ValueError("PADDLE_MOE_OPS_ISA must be portable, avx2 or avx512")
    return ("portable", "AVX2", "AVX-512")[number]  # in the order of Isa in kernels/common/cpu/isa.h


def record_all_reduce(tensor: paddle.Tensor, group_id: int) -> paddle.Tensor:
    """Add a sum over a group to a static graph, where paddle.distributed.all_reduce takes no group."""
    if PADDLE_2:
        raise ValueError("a sharded layer enters a static graph only under Paddle 3; run it eagerly")
    return paddle._C_ops.all_reduce(tensor, group_id, paddle.distributed.ReduceOp.SUM)


def cpu_threads() -> int:
    """How many threads the CPU kernels use: PADDLE_MOE_OPS_NUM_THREADS, else every core that the process may use."""
    count: int = ctypes.CDLL(str(_LIBRARY)).pmo_thread_count()
    if not count:
        raise ValueError("PADDLE_MOE_OPS_NUM_THREADS must be a whole number from 1 to 1024")
    return count
