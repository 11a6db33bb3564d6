import numpy as np
import pytest

import pdlm


def topics_text(lines=1500):
    """Each line draws its words from one of three topics: a0 to a9, b0 to b9, or c0 to c9."""
    rng = np.random.default_rng(0)
    drawn = zip(rng.choice(list("abc"), lines), rng.integers(10, size=(lines, 8)), strict=True)
    return "".join(" ".join(f"{topic}{i}" for i in own) + "\n" for topic, own in drawn)


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text(topics_text())
    return path


@pytest.fixture(scope="session")
def counted(topics, tmp_path_factory):
    """A finished run of count vectors."""
    workdir = tmp_path_factory.mktemp("counted")
    fields = {"data.source": topics, "model.features": 4}
    pdlm.vectors.train(pdlm.load_config("ppmi_svd", fields), workdir)
    return workdir


@pytest.fixture
def random_vectors():
    rng = np.random.default_rng(0)
    return pdlm.vectors.Vectors([f"w{i}" for i in range(60)], rng.normal(size=(60, 5)))
