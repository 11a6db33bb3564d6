import pytest

from pdlm import kinds
from tests.study import pretend


@pytest.fixture
def pretended(monkeypatch):
    """Sweeps write made-up results in place of training. Gives the configs that they ran."""
    ran = []

    def fit(config, workdir):
        ran.append(config)
        return pretend.fit(config, workdir)

    monkeypatch.setattr(kinds, "train", fit)
    return ran
