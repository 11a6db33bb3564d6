import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folders of a tiny GPT-2, of a tiny Llama in shards, and of one with Llama 2's pieces."""
    from tests.language.tiny_models import save_tiny

    folder = tmp_path_factory.mktemp("published")
    return {
        "gpt2": save_tiny(folder / "gpt2", "gpt2"),
        "llama": save_tiny(folder / "llama", "llama", shard="20KB"),
        "pieces": save_tiny(folder / "pieces", "pieces"),
    }
