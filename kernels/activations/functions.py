"""The activations, in float32. The kind is a run-time value: a uniform branch is cheaper than five times the cubins."""

import triton
import triton.language as tl

# As Activation in fused_moe.h.
SILU, GELU, GELU_TANH, RELU, SWIGLU_CLAMPED = map(tl.constexpr, range(5))
CLAMP, CLAMPED_SLOPE = tl.constexpr(7.0), tl.constexpr(1.702)
TANH_LINEAR, TANH_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def sigmoid(z):
    """Two special-function instructions. tl.sigmoid's exact division would cost a large product several percent."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def _normal_distribution(z):
    """Its value and its slope, by the fit in cpu/activation.h: half the instructions of tl.erf, and no branch."""
    bell, root = tl.exp2(z * z * -0.7213475204444817), tl.rsqrt(1.0 + 0.3 * tl.abs(z))
    t = root * root
    fit = ((0.0364374295 * t - 0.160266578) * t + 0.211428985) * t - 0.0581639856
    tail = bell * t * ((((fit * t + 0.13082996) * t + 0.0992567092) * t + 0.120854452) * t + 0.119623035)
    return tl.where(z < 0, tail, 1.0 - tail), bell * 0.3989422804014327


@triton.jit
def activate(kind, gate, up):
    """`up` is 1.0 where there is no gating."""
    if kind == SILU:
        result = gate * sigmoid(gate) * up
    elif kind == GELU:
        result = gate * _normal_distribution(gate)[0] * up
    elif kind == GELU_TANH:
        result = gate * sigmoid(gate * (TANH_LINEAR + TANH_CUBIC * gate * gate)) * up
    elif kind == RELU:
        result = tl.maximum(gate, 0.0, KEEP_NAN) * up
    else:
        low = tl.minimum(gate, CLAMP, KEEP_NAN)
        result = low * sigmoid(CLAMPED_SLOPE * low) * (tl.clamp(up, -CLAMP, CLAMP, KEEP_NAN) + 1.0)
    return result


@triton.jit
def activate_with_slopes(kind, gate, up):
    """`activate`, and its derivatives by the gate and by `up`."""
    if kind == SWIGLU_CLAMPED:
        low = tl.minimum(gate, CLAMP, KEEP_NAN)
        value, slope = _times_sigmoid(low, CLAMPED_SLOPE * low, CLAMPED_SLOPE)
        slope, up_slope = tl.where(gate > CLAMP, 0.0, slope), tl.where(tl.abs(up) > CLAMP, 0.0, value)
        up = tl.clamp(up, -CLAMP, CLAMP, KEEP_NAN) + 1.0
    else:
        value, slope = _value_and_slope(kind, gate)
        up_slope = value
    return value * up, slope * up, up_slope


@triton.jit
def _value_and_slope(kind, gate):
    if kind == SILU:
        value, slope = _times_sigmoid(gate, gate, 1.0)
    elif kind == GELU:
        share, density = _normal_distribution(gate)
        value, slope = gate * share, share + gate * density
    elif kind == RELU:
        value, slope = tl.maximum(gate, 0.0, KEEP_NAN), (gate > 0).to(tl.float32)
    else:
        near = tl.clamp(gate, -16.0, 16.0, KEEP_NAN)  # further out the share is 0 or 1, and the cube may overflow
        cubic = TANH_CUBIC * near * near
        value, slope = _times_sigmoid(gate, near * (TANH_LINEAR + cubic), TANH_LINEAR + 3 * cubic)
    return value, slope


@triton.jit
def _times_sigmoid(z, inner, inner_slope):
    share = sigmoid(inner)
    return z * share, share + share * (1.0 - share) * z * inner_slope
