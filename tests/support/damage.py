"""Hypothesis strategies for files that are wrong in one place."""

import copy
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

from paddle_moe_ops.checkpoint.errors import CheckpointError

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a.(*\\", max_size=4) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["(", ".*", "down_proj"]), inner),
    max_leaves=3,
)


def _places(value, path=()):
    if not isinstance(value, dict | list):
        return
    keys = list(value if isinstance(value, dict) else range(len(value)))
    if path and len(keys) > 40:  # the first few of a vocabulary stand for all of it
        keys = keys[:4]
    for key in keys:
        yield (*path, key)
        yield from _places(value[key], (*path, key))


@st.composite
def json_with_a_change(draw, document, more_keys=()):
    """One value, at any depth, is replaced or removed. `more_keys` may be added at the top."""
    changed = parent = copy.deepcopy(document)
    *path, key = draw(st.sampled_from([*_places(document), *((key,) for key in more_keys)]))
    for step in path:
        parent = parent[step]
    parent[key] = draw(JSON | st.integers(-1, 9))
    if draw(st.integers(0, 9)) == 9:
        del parent[key]
    return changed


@st.composite
def tensors_with_a_change(draw, tensors):
    """One is removed, or has another shape or dtype."""
    name = draw(st.sampled_from(sorted(tensors)))
    array, others = tensors[name], {key: value for key, value in tensors.items() if key != name}
    rows = np.atleast_1d(array)
    shapes = [
        rows[:0],
        rows[1:],
        rows[..., :1],
        rows.T,
        rows[None],
        rows.ravel(),
        rows.ravel()[0],
        np.repeat(rows, 2, 0),
    ]
    dtypes = [
        np.ones(array.shape, dtype) for dtype in ("uint8", "int8", "int32", "int64", "float16", "float32", "bool")
    ]
    changed = [{name: np.array(each, order="C")} for each in shapes + dtypes]
    return others | [{}, *changed][draw(st.integers(0, len(changed)))]


@contextmanager
def may_be_refused(folder, errors=CheckpointError):
    """With one line that names a file in the folder."""
    try:
        yield
    except errors as error:
        assert str(folder) in str(error) and "\n" not in str(error)
