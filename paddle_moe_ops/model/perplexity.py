"""How well a model predicts a text, and how far its predictions are from another model's.

Each model runs a layer at a time on a part of the text, so neither its size nor the text's sets the memory.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops.model.layerwise import HiddenStates, Windows, check_run, runs
from paddle_moe_ops.model.parts import Head
from paddle_moe_ops.model.stored_model import StoredModel

TOKENS_A_PASS = 2**15
_LOGITS_AT_ONCE = 2**23


class Scores(NamedTuple):
    """Means over the tokens that were predicted: all but the first of each window."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(reference || model), in nats
    top1_agreement: float | None = None  # the share of tokens at which both find the same one likeliest


@paddle.no_grad()
def score(model: StoredModel, windows: Windows, reference: StoredModel | None = None) -> Scores:
    """Each window has two tokens or more. The models have one vocabulary."""
    models = [model, reference] if reference else [model]
    passes = [windows[run] for run in runs(0, len(windows), max(TOKENS_A_PASS // len(windows[0]), 1))]
    state_bytes = 4 * sum(map(len, passes[0])) * sum(each.hidden_size for each in models)
    for each in models:
        check_run(each, windows, state_bytes)
    count = sum(len(window) - 1 for window in windows)
    sums: dict[str, float] = defaultdict(float)
    steps = sum(each.num_layers + 1 for each in models)
    bar_format = "{l_bar}{bar}| [{elapsed}<{remaining}]"
    with tqdm(desc="measuring", total=steps * count, bar_format=bar_format, smoothing=0, leave=False, delay=2) as bar:
        for part in passes:
            _add_pass(sums, models, part, bar)
    perplexity = math.exp(sums["loss"] / count)
    if reference is None:
        return Scores(count, perplexity)
    divergence = max(sums["divergence"] / count, 0.0)  # rounding can take it below
    return Scores(count, perplexity, math.exp(sums["reference loss"] / count), divergence, sums["agreed"] / count)


def _add_pass(sums: dict[str, float], models: list[StoredModel], windows: Windows, bar: tqdm) -> None:
    targets = np.concatenate([window[1:] for window in windows])
    states = [_last_states(model, [window[:-1] for window in windows], bar) for model in models]
    heads = [model.load_head() for model in models]
    for rows in runs(0, len(targets), max(_LOGITS_AT_ONCE // models[0].vocab_size, 1)):
        logs = [_log_probabilities(*each, rows) for each in zip(models, heads, states, strict=True)]
        for name, values in zip(("loss", "reference loss"), logs, strict=False):
            sums[name] -= float(np.take_along_axis(values, targets[rows, None], 1).sum(dtype=np.float64))
        if len(logs) == 2:
            ours, theirs = logs
            sums["divergence"] += float((np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64))
            sums["agreed"] += int((ours.argmax(1) == theirs.argmax(1)).sum())
        bar.update(len(models) * len(logs[0]))


def _last_states(model: StoredModel, windows: Windows, bar: tqdm) -> HiddenStates:
    states = HiddenStates(model.load_embedding(), windows)
    for number in range(model.num_layers):
        states.pass_through(model.load_layer(number))
        bar.update(sum(map(len, windows)))
    return states


def _log_probabilities(model: StoredModel, head: Head, states: HiddenStates, rows: slice) -> np.ndarray:
    logits = host.as_array(head(states[rows]))[0]
    if not np.isfinite(logits).all():
        cause = "a weight is damaged, or float16 has overflowed"
        raise FloatingPointError(f"{model.checkpoint.source.folder}: the logits hold NaN or infinity: {cause}")
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))
