"""paddle-moe-ops info and bench."""

import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops import selfcheck
from paddle_moe_ops.formats import FORMATS
from tests.support.checkpoints import command, failure, save
from tests.support.tensors import FLOATS, to_numpy, to_tensor


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch):
    monkeypatch.setattr("paddle_moe_ops.cli.timing.MOST_COPIES", 2)


def output(capsys, *arguments):
    capsys.readouterr()
    assert command(*arguments) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_a_real_process_fails_with_one_line(tmp_path):
    program = [sys.executable, "-m", "paddle_moe_ops", "info", tmp_path]
    done = subprocess.run(program, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    ours = [line for line in done.stderr.splitlines() if str(tmp_path) in line or "Traceback" in line]  # Paddle 2 chats
    assert ours == [f"paddle-moe-ops: {tmp_path}/config.json: No such file or directory"]


def test_info_on_the_installation(device, capsys):
    facts = dict(line.split(maxsplit=1) for line in output(capsys, "info"))
    assert facts["Paddle"].startswith(paddle.__version__)
    assert Path(facts["paddle_moe_ops"].partition(", ")[2]).is_file()
    assert facts["cpu"].endswith(f"kernels, {pmo.cpu_threads()} threads")
    assert device == "cpu" or "sm_" in facts["gpu:0"]


def test_info_on_a_checkpoint(tmp_path, capsys):
    rules = ("--format=wint2.5", "--rule=2:down=keep")
    assert command("quantize", save(tmp_path / "source"), tmp_path / "out", *rules) == 0
    assert output(capsys, "info", tmp_path / "source")[-1] == "1-3 bfloat16 bfloat16 1.7 MiB 16.00"
    assert output(capsys, "info", tmp_path / "out")[-10:] == [
        "family ERNIE-4.5, bfloat16",
        "layers 4, of which 3 have experts",
        "experts 4 of 128 x 192, top 2, and a shared one of width 192",
        "size 894.0 KiB, of which 443.0 KiB is routed experts",
        "row order natural",
        "calibrated no",
        "",
        "layers up down experts' size bits",
        "1, 3 wint2.5 wint2.5 188.0 KiB 2.61",
        "2 wint2.5 bfloat16 255.0 KiB 7.08",
    ]


@pytest.mark.slow
def test_the_check_passes_even_beside_an_unbuilt_checkout(device, tmp_path, monkeypatch, capfd):
    (tmp_path / "paddle_moe_ops").mkdir()
    (tmp_path / "paddle_moe_ops/__init__.py").write_text("raise ImportError('no compiled library')")
    monkeypatch.chdir(tmp_path)
    lines = output(capfd, "info", "--check", "--device", device)
    assert any(line.startswith(f"The worst relative error on {device}") for line in lines)
    passed = {tuple(line.split()[:2]) for line in lines if line.endswith(" ok")}
    formats = {"plain", *FORMATS, *selfcheck.OTHER_CASES} - {line.split()[0] for line in lines if "needs sm_89" in line}
    assert passed == {(format, dtype) for format in formats for dtype in FLOATS}
    assert lines[-1] == f"{len(passed)} of {len(passed)} cases passed."


@pytest.mark.parametrize("factor", [1.5, float("nan")])
@pytest.mark.parametrize(
    ("function", "place", "name"),
    [("fused_moe", 0, "result"), ("grad", 0, "gradient of x"), ("grad", 1, "gradient of logits")],
)
def test_the_check_finds_one_wrong_token(monkeypatch, capsys, function, place, name, factor):
    module = pmo if function == "fused_moe" else paddle
    right = getattr(module, function)

    def spoil(tensor):
        values = to_numpy(tensor).copy()
        values[1400:1401] *= factor
        return to_tensor(values)

    def wrong(*arguments):
        result = right(*arguments)
        if function == "grad":
            return [spoil(tensor) if number == place else tensor for number, tensor in enumerate(result)]
        return result if paddle.is_grad_enabled() else spoil(result)

    monkeypatch.setattr(module, function, wrong)
    monkeypatch.setattr(selfcheck, "FORMATS", [])
    monkeypatch.setattr(selfcheck, "OTHER_CASES", {})
    monkeypatch.setattr(selfcheck, "LIMITS", {"bfloat16": selfcheck.LIMITS["bfloat16"]})
    assert selfcheck.main() == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3].endswith(f"FAILED: {name}")
    assert lines[-1] == "0 of 1 cases passed."


def test_the_check_goes_on_after_a_kernel_refuses(monkeypatch, capsys):
    def refuse(*arguments):
        raise RuntimeError("this build has no\nkernel")

    monkeypatch.setattr(pmo, "fused_moe", refuse)
    monkeypatch.setattr(selfcheck, "FORMATS", [])
    monkeypatch.setattr(selfcheck, "OTHER_CASES", {})
    assert selfcheck.main() == 1
    assert capsys.readouterr().out.count("FAILED: RuntimeError: this build has no kernel\n") == len(FLOATS)


@pytest.mark.parametrize(
    ("ending", "message"),
    [("exit 1", "failed on cpu"), ("kill -SEGV $$", "crashed on cpu in the last case shown (Segmentation fault)")],
)
def test_a_failed_or_crashed_check_fails_the_command(tmp_path, monkeypatch, capfd, ending, message):
    child = tmp_path / "python"
    child.write_text(f"#!/bin/sh\nulimit -c 0\n{ending}")
    child.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(child))
    assert command("info", "--check") == 1
    assert capfd.readouterr().err == f"paddle-moe-ops: the check {message}\n"


def test_bench_on_a_shape(device, capsys):
    lines = output(capsys, "bench", "--shape", 128, 64, 4, 2, "--tokens", 1, 5, "--device", device)
    assert lines[0].startswith(f"4 experts of 128 x 64, top 2, bfloat16 tokens, on {device}")
    rows = [line.split() for line in lines[3:]]
    assert [(row[0], row[3]) for row in rows] == [("bfloat16", "1"), ("bfloat16", "5"), ("wint2", "1"), ("wint2", "5")]
    microseconds, rate = float(rows[0][4]), float(rows[0][6])
    assert rate == pytest.approx(2 * 3 * 128 * 64 * 2 / microseconds / 1000, rel=0.02, abs=0.06)


def test_bench_times_the_block_with_its_router_and_shared_expert(monkeypatch, capsys):
    calls, forward = [], pmo.nn.MoE.forward

    def seconds(work, wait):
        """A round of 8 calls takes 8 microseconds, and one more for each that is a whole block."""
        calls.clear()
        work()
        return 8e-6 + 1e-6 * calls.count([128, 48])

    monkeypatch.setattr("paddle_moe_ops.cli.timing._median_seconds", seconds)
    monkeypatch.setattr(
        pmo.nn.MoE, "forward", lambda self, *x, **more: calls.append(self.shared.w1.shape) or forward(self, *x, **more)
    )
    lines = output(capsys, "bench", "--shape", 128, 64, 4, 2, "--shared=24", "--tokens=2", "--device=cpu")
    assert lines[2] == "weights size tokens routed us TFLOP/s GB/s block us"
    assert [line.split()[4::3] for line in lines[3:]] == [["1.0", "2.0"]] * 2


def test_bench_on_a_checkpoint(device, tmp_path, capsys):
    assert command("quantize", save(tmp_path / "source"), tmp_path / "out", "--format=wint2", "--rule=2:up=keep") == 0
    lines = output(capsys, "bench", tmp_path / "out", "--layer=2", "--tokens=3")
    assert lines[0].startswith("4 experts of 128 x 192, top 2, a shared one of width 192,")
    assert lines[3].startswith("bfloat16 and wint2 ")
    lines = output(capsys, "bench", tmp_path / "out", "--tokens=3", "--dtype=float32", "--format", "plain", "wint2.5")
    assert [line.split()[0] for line in lines[3:]] == ["float32", "wint2.5"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("128 64 4 5", "K is 5 but must be from 1 to 4"),
        ("0 64 4 2", "H is 0"),
        ("100 64 4 2", "wint2 needs K to be a multiple of 64"),
        ("128 64 4 2 --tokens 0", "--tokens is 0"),
        ("128 64 4 2 --shared=-1", "--shared is -1"),
        ("128 64 4 2 --layer 1", "are for a checkpoint"),
    ],
)
def test_bench_refuses_a_bad_shape(capsys, arguments, message):
    assert message in failure(capsys, "bench", "--shape", *arguments.split())
