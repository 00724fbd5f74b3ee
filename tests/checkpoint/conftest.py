import pytest

from tests.support.checkpoints import contents, save


@pytest.fixture
def source(tmp_path):
    """Every test also checks that the source is left as it was."""
    folder = save(tmp_path / "source")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
