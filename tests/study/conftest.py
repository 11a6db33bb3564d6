import pytest

from pdlm import kinds
from pdlm.study import company
from tests.study import pretend


@pytest.fixture(autouse=True)
def _alone_by_default(monkeypatch):
    """Tests stand in for the training of one run, so no device may choose a population."""
    monkeypatch.setattr(company, "_default", lambda config: 1)


@pytest.fixture
def pretended(monkeypatch):
    """Sweeps write made-up results in place of training. Gives the configs that they ran."""
    ran = []

    def fit(config, workdir):
        ran.append(config)
        return pretend.fit(config, workdir)

    monkeypatch.setattr(kinds, "train", fit)
    return ran
