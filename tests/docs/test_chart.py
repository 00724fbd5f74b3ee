"""The README's chart shows what the benchmark's report says."""

import pytest

from benchmarks.chart import CASES, draw


def report(cases):
    times = {"us": 20.0, "limit_us": 10.0, "peers": {"grouped_mm": 150.0, "vLLM": 50.0}}
    return {"gpu": "H100", "rows": [{"suite": "gpu_layer", "case": case, **times} for case in cases]}


def test_bars_are_ours_the_fastest_peer_and_the_limit():
    (axes,) = draw(report(CASES)).axes
    assert [bar.get_width() for bar in axes.patches] == [1, 2.5, 0.5] * len(CASES)
    assert [label.get_text().strip() for label in axes.texts[:3]] == ["20.0 µs", "50.0 µs  vLLM", "10.0 µs"]


def test_a_lost_row_and_one_without_a_peer_show_as_such():
    rows = report(CASES)
    rows["rows"][0]["peers"], rows["rows"][1]["peers"] = {"SonicMoE": 15.0}, {}
    (axes,) = draw(rows).axes
    assert [bar.get_width() for bar in axes.patches[1:5:3]] == [0.75, 0]
    assert [label.get_text() for label in axes.texts[1:5:3]] == ["15.0 µs  SonicMoE", "no peer was run"]


def test_each_row_names_the_card_of_its_report():
    first, *others = CASES
    (axes,) = draw(report([first]) | {"gpu": "NVIDIA H100 80GB HBM3"}, report(others) | {"gpu": "NVIDIA H200"}).axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels[:2] == ["2-bit, 1 token (H100)", "2-bit, 16 tokens (H200)"]


def test_a_missing_row_is_named():
    with pytest.raises(ValueError, match="no row 'ERNIE-21B, wint2, 1'"):
        draw(report(list(CASES)[1:]))
