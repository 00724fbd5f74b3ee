"""The CPU benchmark's inputs pass its own check against the reference. Nothing is timed."""

import pytest

from benchmarks import cpu_layer


@pytest.mark.parametrize("case", [case for case in cpu_layer.CASES if case.backward], ids=str)
def test_every_gradient_has_a_relative_error_within_the_tolerance(case, monkeypatch):
    for name, value in {"HIDDEN": 64, "INTERMEDIATE": 64, "ROTATED_BYTES": 0}.items():
        monkeypatch.setattr(cpu_layer, name, value)
    layers, _ = cpu_layer._layers(case.weights)
    _, error, _ = cpu_layer._turn(case, layers)
    assert 0 < error <= cpu_layer.TOLERANCE[case.dtype]
