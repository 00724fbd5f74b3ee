"""Writes gptq_products.npz: what auto-round's GPTQ layers make of a token, for every layer of every case.

Run it from this folder with auto-round 0.16.1. That needs pandas and pyarrow, so the tests read its results instead.
"""

import numpy as np
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from small_qwen import GPTQ_CASES, LINEARS, gptq_layer, gptq_settings, probe

AT_ONCE = 64  # outputs: with a g_idx, its layers drop those beyond the number of inputs


def product(case, name):
    settings, tensors, (outputs, inputs) = gptq_settings(case, name), gptq_layer(case, name), LINEARS[name]
    kind = (qlinear_torch_zp if GPTQ_CASES[case][1] == 1 else qlinear_torch).QuantLinear
    layer = kind(
        settings["bits"], settings["group_size"], inputs, AT_ONCE, bias=False, g_idx="g_idx" in tensors
    ).float()
    results = []
    for piece in range(count := outputs // AT_ONCE):
        pieces = {part: np.hsplit(array, count)[piece] if array.ndim == 2 else array for part, array in tensors.items()}
        layer.load_state_dict({part: torch.from_numpy(array) for part, array in pieces.items()})
        results.append(layer(torch.from_numpy(probe(name))).numpy()[0])
    return np.concatenate(results)


if __name__ == "__main__":
    np.savez("gptq_products.npz", **{case: np.concatenate([product(case, n) for n in LINEARS]) for case in GPTQ_CASES})
