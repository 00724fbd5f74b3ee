"""The activations, in float32, each named as its row.

Each takes the gate, its partner and the row's parameters, and gives the value and its derivatives by those two.
"""

import triton
import triton.language as tl

TANH_LINEAR, TANH_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def sigmoid(z):
    """Two special-function instructions. tl.sigmoid's exact division would cost a large product several percent."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def _normal_distribution(z):
    """Its value and its slope, by the fit in functions.h: half the instructions of tl.erf, and no branch."""
    bell, root = tl.exp2(z * z * -0.7213475204444817), tl.rsqrt(1.0 + 0.3 * tl.abs(z))
    t = root * root
    fit = ((0.0364374295 * t - 0.160266578) * t + 0.211428985) * t - 0.0581639856
    tail = bell * t * ((((fit * t + 0.13082996) * t + 0.0992567092) * t + 0.120854452) * t + 0.119623035)
    return tl.where(z < 0, tail, 1.0 - tail), bell * 0.3989422804014327


@triton.jit
def _times_sigmoid(z, inner, inner_slope):
    share = sigmoid(inner)
    return z * share, share + share * (1.0 - share) * z * inner_slope


@triton.jit
def _times_up(curve, up):
    value, slope = curve
    return value * up, slope * up, value


@triton.jit
def silu(gate, up, parameters):
    return _times_up(_times_sigmoid(gate, gate, 1.0), up)


@triton.jit
def gelu(gate, up, parameters):
    share, density = _normal_distribution(gate)
    return _times_up((gate * share, share + gate * density), up)


@triton.jit
def gelu_tanh(gate, up, parameters):
    near = tl.clamp(gate, -16.0, 16.0, KEEP_NAN)  # further out the share is 0 or 1, and the cube may overflow
    cubic = TANH_CUBIC * near * near
    return _times_up(_times_sigmoid(gate, near * (TANH_LINEAR + cubic), TANH_LINEAR + 3 * cubic), up)


@triton.jit
def relu(gate, up, parameters):
    return _times_up((tl.maximum(gate, 0.0, KEEP_NAN), (gate > 0).to(tl.float32)), up)


@triton.jit
def relu2(gate, up, parameters):
    positive = tl.maximum(gate, 0.0, KEEP_NAN)
    return _times_up((positive * positive, 2.0 * positive), up)


@triton.jit
def swiglu_clamped(gate, up, parameters):
    limit, alpha = parameters
    low, factor = tl.minimum(gate, limit, KEEP_NAN), tl.clamp(up, -limit, limit, KEEP_NAN) + 1.0
    value, slope = _times_sigmoid(low, alpha * low, alpha)
    return value * factor, tl.where(gate > limit, 0.0, slope) * factor, tl.where(tl.abs(up) > limit, 0.0, value)
