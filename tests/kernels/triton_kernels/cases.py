"""Small, awkward inputs for the interpreter."""

import numpy as np

from tests.support import hooks
from tests.support.moe_cases import Case


def ragged(dtype, tokens, hidden, intermediate, kinds=("plain", "plain"), biases=True, **options):
    """It has a pair with no expert, a repeated id and an idle expert."""
    case = Case.random(
        tokens, hidden, intermediate, 4, 3, dtype, kind=kinds[0], w2_kind=kinds[1], biases=biases, **options
    )
    ids = np.random.default_rng(tokens).choice([0, 1, 3], (tokens, 3)).astype(np.int64 if tokens % 2 else np.int32)
    ids[0], ids[1:2, 0] = (3, 2**32 if tokens % 2 else 4, 3), -1
    return case.but(topk_ids=ids).safe_from_jumps()


def check_forward(case, **plan):
    with hooks.confirmed_plan(**plan):
        case.check()


def check_gradients(case, **plan):
    """These also show that the forward pass kept the right pre-activation."""
    with hooks.confirmed_plan(**plan):
        case.check_gradients()
