"""The examples, commands and links of README.md and docs/, taken from the pages themselves."""

import importlib.util
import io
import re
import shlex
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from benchmarks import __main__ as benchmarks
from docs import write_api
from paddle_moe_ops._paddle.version import PADDLE_2
from paddle_moe_ops.checkpoint.projections import packed_name
from tests.distributed.launcher import launch
from tests.support import checkpoints, documents, text_models
from tests.support.documents import PAGES, ROOT
from tests.support.tensors import to_numpy

GRANITE, ERNIE = "ibm-granite/granite-3.1-1b-a400m-instruct", "ERNIE-4.5-300B-A47B-2Bits-Paddle"
SIZE, EXPERTS = 64, 2
DISTRIBUTED = "docs/distributed.md"
PADDLEFORMERS = "docs/paddleformers.md"  # test_patch_checkpoints.py runs it, where that package is
EXAMPLES = [page for page in PAGES if documents.code(page, "python") and page not in (DISTRIBUTED, PADDLEFORMERS)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


def save_granite(folder, layers):
    text_models.save_granite_weights(folder, layers)
    checkpoints.safetensors.save_file({f"layers.{n}": normal(32, SIZE) for n in range(layers)}, "states.safetensors")
    Path("notes.txt").write_text(text_models.TEXT)


def save_two_bit_ernie(folder, layer=20):
    block = f"ernie.layers.{layer}.mlp"
    tensors = {f"{block}.gate.weight": normal(SIZE, EXPERTS)}
    for projection, columns in (("up_gate_proj", 2 * SIZE), ("down_proj", SIZE)):
        packed = pmo.quantize(normal(EXPERTS, SIZE, columns), "wint2", k_order="permuted").to_packed()
        for name in packed.keys() - {"k_order"}:
            for expert, array in enumerate(to_numpy(packed[name])):
                tensors[packed_name(f"{block}.experts.{{e}}.{projection}", expert, name)] = array
    ranges = {"moe_w2_quant_config": {"quant_type": "wint2", "quant_start_layer": 0, "quant_end_layer": layer}}
    config = {"hidden_size": SIZE, "moe_intermediate_size": SIZE, "moe_num_experts": EXPERTS, "moe_use_aux_free": False}
    config |= {"moe_num_shared_experts": 0, "num_hidden_layers": layer + 1}
    checkpoints.save(
        folder, tensors, checkpoints.ERNIE | config | {"quantization_config": {"moe_quant_config": ranges}}
    )


@pytest.fixture
def small_models(tmp_path, monkeypatch, page):
    """Works in a new folder, where the names of the docs' models lead to small checkpoints and not to the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr("paddle_moe_ops.cli.quantize.CALIBRATION_TOKENS", 100)
    names_a_layer = re.search(r"--rule|--layer|layer=", documents.code(page, "sh") + documents.code(page, "python"))
    save_granite(Path(GRANITE), 24 if names_a_layer else 2)
    save_two_bit_ernie(Path(ERNIE))


@pytest.mark.parametrize("page", EXAMPLES)
def test_python_examples(small_models, page):
    if PADDLE_2 and "moe.json" in documents.code(page, "python"):
        pytest.skip("it names a graph file of Paddle 3")
    results = [value for value in documents.run_python(page).values() if isinstance(value, paddle.Tensor)]
    assert results
    assert all(np.isfinite(to_numpy(result)).all() for result in results)


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2's DataParallel fails on a sharded layer")
@pytest.mark.slow
def test_the_distributed_example(tmp_path):
    program = documents.code(DISTRIBUTED, "python")
    ranks, script = re.search(r"# python -m paddle.distributed.launch --nproc_per_node (\d+) (\S+)", program).groups()
    (tmp_path / script).write_text(program)
    status, printed = launch(int(ranks), tmp_path, script)
    assert status == 0, printed
    states = [paddle.load(str(path)) for path in sorted(tmp_path.glob("rank-*.pdparams"))]
    assert [state["shard_bounds"].tolist() for state in states] == [[0, 4, 0, 128], [4, 8, 0, 128]]
    np.testing.assert_array_equal(*(to_numpy(state["router.weight"]) for state in states))


@pytest.mark.parametrize("page", [page for page in PAGES if "paddle-moe-ops" in documents.code(page, "sh")])
@pytest.mark.slow
def test_our_commands(small_models, page):
    text_models.save_tokenizer(Path(GRANITE))
    for program, *arguments in documents.commands(page):
        if program == "paddle-moe-ops":
            if "--shape" in arguments:  # a real model's takes gigabytes
                first = arguments.index("--shape") + 1
                arguments[first : first + 4] = SIZE, SIZE, EXPERTS, 2
            assert checkpoints.command(*arguments) == 0


@pytest.mark.parametrize("page", PAGES)
def test_other_commands_name_what_exists(page):
    inline = re.findall(r"`((?:make|pip|python) [^`]+)`", documents.prose(page))
    targets = re.search(r"^\.PHONY:(.*)", documents.text("Makefile"), re.MULTILINE)[1].split()
    for words in [*documents.commands(page), *map(shlex.split, inline)]:
        match words:
            case ["make", *wanted]:
                assert set(wanted) <= set(targets)
            case ["pip", *arguments]:
                for extra in re.findall(r"\[(\w+)\]", " ".join(arguments)):
                    assert f"\n{extra} = [" in documents.text("pyproject.toml")
            case ["python", "-m", "benchmarks", *arguments]:
                suites = [word for word in arguments if word.isidentifier()]
                assert set(suites) <= {*benchmarks.CPU_SUITES, *benchmarks.GPU_SUITES}
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module)
            case ["python", script, *_]:
                assert (ROOT / script).is_file()
            case _:
                assert words[0] == "paddle-moe-ops", f"nothing checks {words}"


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    prose = documents.prose(page)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = Path(page).parent / file if file else page
        assert (ROOT / target).is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", documents.prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:paddle_moe_ops|kernels|builder|tests|benchmarks|examples)/[\w./]+)`", prose):
        assert (ROOT / path).exists()


def test_the_api_reference_follows_the_docstrings():
    assert documents.text("docs/api.md") == write_api.page(), "run python -m docs.write_api"
