"""Draws a whole call of fused_moe from one seed: sizes, formats, options, routing and the GPU's plan."""

import dataclasses
import math

import numpy as np

from paddle_moe_ops.reference import scaled
from tests.support.hooks import DECODE, EXPAND
from tests.support.moe_cases import ACTIVATIONS, EIGHT_BIT, FACTORS, JUMPING, QUANTIZED, UNGATED, Case
from tests.support.tensors import rounded

# These keep the float64 reference to a fraction of a second.
MOST_WEIGHTS, MOST_PRODUCTS, MOST_ACTIVATIONS = 1_500_000, 100_000_000, 300_000


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most, least=1):
        """Each order of magnitude is as likely as another, and a third of the sizes lie at the edge of a tile."""
        most = max(most, least)
        size = math.exp(self.rng.uniform(math.log(least), math.log(most + 1)))
        if self.chance(1 / 3):
            size = 2 ** round(math.log2(size)) + self.one_of(-1, 0, 1)
        return int(np.clip(size, least, most))

    def normal(self, shape, dtype):
        return rounded(self.rng.standard_normal(shape), dtype)

    def ids(self, tokens, top_k, experts):
        """Distinct within a row, or even or skewed with repeats; and often with ids that mean no expert."""
        odds = self.rng.random(experts) ** self.one_of(0, 0, 3, 100) + 1e-300
        dtype = self.one_of(np.int32, np.int64)
        ids = self.rng.choice(experts, (tokens, top_k), p=odds / odds.sum()).astype(dtype)
        if top_k <= experts and self.chance(0.25):
            ids = ((ids[:, :1] + self.rng.permutation(experts)[:top_k]) % experts).astype(dtype)
        bad = [-2, -1, experts, experts + 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        bad += [2**32, 2**32 + experts - 1] if dtype == np.int64 else []
        spoiled = self.rng.random(ids.shape) < self.one_of(0, 0, 0, 0.1, 0.1, 0.5, 0.9)
        ids[spoiled] = self.rng.choice(np.array(bad, dtype), spoiled.sum())
        return ids

    def mask(self, length, marked):
        return (self.rng.permutation(length) < marked).astype(self.one_of(bool, np.int32, np.int64))


@dataclasses.dataclass
class Layer:
    case: Case
    kinds: tuple
    wanted: list  # the gradients
    plan: dict  # the keywords of forced_plan
    misaligned: str | None  # the input that starts one element into its allocation

    def __str__(self):
        inputs = [f"{name} {getattr(a, 'dtype', '')}{list(a.shape)}" for name, a in self.case.inputs.items()]
        inputs += [f"lora {[factor.shape for factor in self.case.lora[:4]]}"] if self.case.lora else []
        return ", ".join(map(str, [*inputs, self.case.activation, *list(vars(self).values())[1:]]))


def _kinds(draw, small):
    def kind():
        return draw.one_of("plain", "plain", draw.one_of(*EIGHT_BIT), *[draw.one_of(*QUANTIZED)] * 3)

    if small:  # any two, side by side
        return tuple(draw.one_of("plain", *[draw.one_of(*QUANTIZED)] * 3) for _ in range(2))
    first = kind()
    if draw.chance(0.2):  # only beside a plain weight can a quantised one have any number of columns
        return draw.one_of((first, "plain"), ("plain", first))
    return first, kind() if draw.chance(0.3) else first


def _small_sizes(draw, kinds, least):
    hidden, width = (
        int(draw.rng.integers(least, 201)) if kind == "plain" else draw.one_of(64, 128, 192) for kind in kinds
    )
    tokens, experts = (int(draw.rng.integers(*ends)) for ends in ((0, draw.one_of(21, 701)), (1, 12)))
    return tokens, hidden, width, experts, draw.size(experts)


def _sizes(draw, kinds, least, gated):
    """Tokens, H, I, E and k."""
    unit = 8 if draw.chance(0.4 if kinds.count("plain") == 1 else 0.8) else 1
    hidden, width = draw.size(1100, least), draw.size(1100, least)
    if draw.chance(0.1):
        hidden, width = draw.size(200, least), draw.size(2200, 1024) * (1 if gated else 2)
    hidden, width = (
        size + -size % (unit if kind == "plain" else 64) for size, kind in zip((hidden, width), kinds, strict=True)
    )
    columns = width * (2 if gated else 1)
    experts = draw.size(min(draw.one_of(8, 8, 64, 1024), MOST_WEIGHTS // (hidden * columns)))
    most_pairs = min(MOST_PRODUCTS // (hidden * columns), MOST_ACTIVATIONS // max(columns, hidden))
    top_k = draw.size(min(draw.one_of(4, 8, 32), most_pairs))
    most = most_pairs // top_k
    tokens = (
        0
        if draw.chance(0.01)
        else draw.one_of(1, draw.size(most), draw.size(most), *[draw.size(most, most // 4 + 1)] * 2)
    )
    return tokens, hidden, width, experts, top_k


def _routing(draw, tokens, experts, top_k):
    inputs, all_experts = {}, experts
    if draw.chance(0.2):
        all_experts = draw.size(min(4 * experts, 1024), experts)
        inputs["expert_mask"] = draw.mask(all_experts, experts + draw.one_of(0, 0, 0, -1, 1))
    if draw.chance(0.2):
        inputs["num_tokens"] = np.int32([draw.rng.integers(-1, tokens + 2)])
    # A token's weights share their sign, so that those of a repeated id do not cancel.
    weights = draw.rng.uniform(0.2, 1, (tokens, top_k)) * draw.rng.choice([-1, 1], (tokens, 1))
    return inputs | {"topk_weights": np.float32(weights), "topk_ids": draw.ids(tokens, top_k, all_experts)}


def _plan(draw, tokens):
    if draw.chance(0.25):
        return {}
    return {
        "path": draw.one_of(0, DECODE, DECODE, EXPAND),
        "tile_rows": draw.one_of(0, 8, 16, 32, 64, 128, 128),
        "splits": (draw.one_of(0, 1, 2, 3, 4), draw.one_of(0, 1, 2, 3, 4)),
        "chunk_tokens": draw.size(tokens, tokens // 8 + 1) if draw.chance(0.2) else 0,
    }


def random_layer(seed, sort):
    """The sort "any" has every order of magnitude, "small" mixes formats freely, and "plain" trains plain weights."""
    draw, small = Draw([seed, ("any", "small", "plain").index(sort)]), sort == "small"
    kinds, trained = _kinds(draw, small), draw.chance(0.25 if small else 0.45)
    if sort == "plain":
        kinds, trained = ("plain", "plain"), True
    dtype = draw.one_of("float32", "float16", "float16", "bfloat16", "bfloat16")
    # Only a plain w1 can give a pre-activation that no rounding carries across a jump.
    activation = draw.one_of(*(a for a in ACTIVATIONS if a not in JUMPING or kinds[0] == "plain" or not trained))
    gated = activation not in UNGATED or draw.chance(0.6)
    # In a handful of 16-bit values, one that cancels by chance would rule the error.
    least = 1 if dtype == "float32" else 8 if small and not trained else 16
    if sort == "plain":
        sizes = draw.size(512, 4), draw.size(512, least), draw.size(512, least), draw.size(64), draw.size(8)
    else:
        sizes = _small_sizes(draw, kinds, least) if small else _sizes(draw, kinds, least, gated)
    tokens, _, width, experts, top_k = sizes

    options = {"activation": activation, "gated": gated, "biases": (draw.chance(0.5), draw.chance(0.5))}
    case = Case.random(*sizes, dtype, kind=kinds[0], w2_kind=kinds[1], seed=seed, **options)
    case = case.but(**_routing(draw, tokens, experts, top_k))
    if trained:
        case = case.safe_from_jumps()
    if kinds[1] in EIGHT_BIT and draw.chance(0.5):
        case.smooth_scale = np.float32(2 ** draw.rng.uniform(-1.5, 1.5, (experts, width)))
    if kinds[0] in EIGHT_BIT and draw.chance(0.4):
        levels, case.x_scale = scaled.quantize_rows(case.x, kinds[0])
        case.x = levels.view(np.uint8) if kinds[0] == "fp8" else levels
    if tokens % 3 == 0:
        case = case.with_leading_axes(3, tokens // 3)

    names = case.differentiable()
    wanted = names if draw.chance(0.6) else [name for name in names if draw.chance(0.5)]
    misaligned = draw.one_of(*names) if tokens and draw.chance(0.08) else None
    plan = _plan(draw, tokens)
    if case.x_scale is None and not (trained and activation in JUMPING) and draw.chance(0.3):
        case = case.with_lora(draw.size(min(128, MOST_WEIGHTS // (experts * 2 * max(sizes[1:3])))), draw.size(32))
        wanted = [*wanted, *(name for name in FACTORS if draw.chance(0.8))]
    return Layer(case, kinds, wanted if trained else [], plan, misaligned)
