import pytest

import pdlm
from tests.encoders import toys


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    return toys.write_treebank(tmp_path_factory.mktemp("treebank"))


@pytest.fixture(scope="session")
def finished(corpus, treebank, tmp_path_factory):
    """Gives a preset's config, how to train it, and the folder of its finished run."""
    runs = {}

    def run(preset):
        if preset not in runs:
            is_tagger = preset == "characters"
            train = pdlm.encoders.train_tagger if is_tagger else pdlm.encoders.train
            workdir = tmp_path_factory.mktemp(preset)
            train(config := toys.config(preset, treebank if is_tagger else corpus), workdir)
            runs[preset] = config, train, workdir
        return runs[preset]

    return run
