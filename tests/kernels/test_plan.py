"""The GPU's launch plan, which every build can make."""

import itertools
import os
import subprocess
import sys

import pytest

from paddle_moe_ops.formats.table import STORED_FORMATS
from tests.support.hooks import DECODE, EXPAND, PERSISTENT, forced_plan, plan_for

IDS = {"plain": 0} | {row.key: row.id for row in STORED_FORMATS}
ERNIE, MIXTRAL = (2560, 1536, 64, 6), (4096, 14336, 8, 2)  # H, I, E and k


@pytest.mark.parametrize(
    ("arch", "format", "tokens", "layer", "expected"),
    [
        (90, "plain", 1, ERNIE, dict(tile_rows=16, sorted=0, decode=0)),
        (90, "plain", 16, ERNIE, dict(tile_rows=16, sorted=1, wide=1, narrow=0)),
        (90, "plain", 8192, ERNIE, dict(tile_rows=128, spread=0, chunk_tokens=8192)),
        (90, "plain", 8192, MIXTRAL, dict(tile_rows=128, spread=1)),
        (80, "plain", 8192, MIXTRAL, dict(tile_rows=128, spread=0, hopper=0)),
        (90, "Fp8", 8192, MIXTRAL, dict(tile_rows=128, spread=0, quantize=1)),
        (90, "Wint2", 1, ERNIE, dict(decode=1, tile_rows=8, splits=(2, 2), part_bytes=(4, 4), staging_warps=(16, 8))),
        (90, "Wint2", 8192, ERNIE, dict(decode=1, tile_rows=128, splits=(1, 1), part_bytes=(2, 2))),
        (80, "Wint2", 8192, ERNIE, dict(decode=0, tile_rows=128)),
        (90, "Wint2", 16384, ERNIE, dict(decode=0)),
        (90, "Fp8Blocks", 128, ERNIE, dict(decode=1, blocks=0)),
        (90, "Fp8Blocks", 8192, ERNIE, dict(decode=0, blocks=1, tile_rows=128)),
        (89, "Fp8Blocks", 8192, ERNIE, dict(decode=0, blocks=0)),
    ],
)
def test_the_plans_of_published_layers(arch, format, tokens, layer, expected):
    plan = plan_for(arch, IDS[format], tokens, *layer)
    assert {name: plan[name] for name in expected} == expected


@pytest.mark.parametrize("format", IDS)
def test_any_size_gets_tiles_that_exist_and_a_bounded_workspace(format):
    for arch, tokens, layer in itertools.product(
        (89, 90), (1, 7, 300, 5000, 10**6), (ERNIE, MIXTRAL, (64, 64, 1024, 32))
    ):
        plan, (hidden, intermediate, _, top_k) = plan_for(arch, IDS[format], tokens, *layer), layer
        assert plan["tile_rows"] in ((8, 32, 128) if plan["decode"] else (16, 32, 64, 128))
        assert all(1 <= splits <= 4 for splits in plan["splits"])
        assert 1 <= plan["chunk_tokens"] <= tokens
        assert plan["chunk_tokens"] * top_k * 2 * (hidden + intermediate) <= 2**31


@pytest.mark.parametrize(
    ("arch", "format", "tokens", "layer", "able", "worth"),
    [
        (90, "plain", 1, ERNIE, True, True),
        (90, "plain", 8, (1024, 512, 32, 8), True, True),
        (90, "plain", 8, ERNIE, True, False),
        (90, "plain", 1, MIXTRAL, True, False),
        (90, "plain", 1, (256, 32, 8, 2), True, False),
        (90, "plain", 9, (1024, 512, 32, 8), False, False),
        (80, "plain", 1, ERNIE, False, False),
        (90, "Wint2", 1, ERNIE, False, False),
        (90, "plain", 1, (2560, 1536, 60, 6), False, False),
        (90, "plain", 1, (2560, 1536, 1024, 6), False, False),
        (90, "plain", 1, (2560, 1544, 64, 6), False, False),
        (90, "plain", 1, (2592, 1536, 64, 6), False, False),
        (90, "plain", 1, (192, 1536, 64, 6), False, False),
        (90, "plain", 8, (256, 1024, 256, 32), False, False),  # more slices than a thread block has room for
    ],
)
def test_a_block_is_one_launch_for_few_tokens_and_few_bytes(arch, format, tokens, layer, able, worth):
    assert plan_for(arch, IDS[format], tokens, *layer)["persistent"] == worth
    with forced_plan(PERSISTENT):
        assert plan_for(arch, IDS[format], tokens, *layer)["persistent"] == able


@pytest.mark.parametrize(
    ("variable", "value", "persistent"),
    [("PADDLE_TRAINERS_NUM", "1", 1), ("PADDLE_TRAINERS_NUM", "2", 0), ("PADDLE_MOE_OPS_NO_PERSISTENT_LAUNCH", "1", 0)],
)
def test_no_launch_takes_a_gpu_that_others_may_need(monkeypatch, variable, value, persistent):
    monkeypatch.setenv(variable, value)
    assert plan_for(90, IDS["plain"], 1, *ERNIE)["persistent"] == persistent


def test_the_gradient_of_the_activation_is_fused_only_in_large_tiles_on_hopper():
    plans = [plan_for(arch, 0, tokens, *ERNIE, backward=True) for arch, tokens in [(90, 8192), (90, 16), (80, 8192)]]
    assert [(plan["fuse_gradient"], plan["exact_gradient"]) for plan in plans] == [(1, 0), (0, 1), (0, 0)]


def test_hopper_decodes_for_the_gradient_of_few_bfloat16_rows():
    calls = [(90, 1024, "bfloat16"), (90, 8192, "bfloat16"), (90, 1024, "float16"), (80, 1024, "bfloat16")]
    plans = [plan_for(arch, IDS["Wint2"], tokens, *ERNIE, dtype, backward=True) for arch, tokens, dtype in calls]
    assert [(plan["decode"], plan["tile_rows"]) for plan in plans] == [(1, 64), (0, 128), (0, 128), (0, 128)]


def test_a_variable_keeps_fp8_blocks_activations_exact():
    script = (
        f"from tests.support.hooks import plan_for; print(plan_for(90, {IDS['Fp8Blocks']}, 8192, *{ERNIE})['blocks'])"
    )
    environment = os.environ | {"PADDLE_MOE_OPS_EXACT_FP8_BLOCK": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["0"]


def test_a_forced_plan_holds_where_the_inputs_allow():
    with forced_plan(EXPAND, 64, chunk_tokens=10):
        plan = plan_for(90, IDS["Wint2"], 100, *ERNIE)
    assert (plan["decode"], plan["tile_rows"], plan["chunk_tokens"]) == (0, 64, 10)
    with forced_plan(DECODE, 8, (3, 1)):
        assert plan_for(90, IDS["Wint2"], 100, *ERNIE)["splits"] == (3, 1)
        assert not plan_for(90, IDS["Wint2"], 100, *ERNIE, dtype="float32")["decode"]
