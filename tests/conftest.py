import shutil
import sys

import pytest

import pdlm
from pdlm import registry
from pdlm.cli import main
from tests import support

GAMMA = {"loss.divergence": "gamma", "loss.power": 1.5, "loss.estimator": "sampled_softmax"}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return support.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A finished run that needs calibration. Tests that change it take `run_copy`."""
    workdir = tmp_path_factory.mktemp("trained")
    pdlm.train(support.small_config(corpus, GAMMA | {"epochs": 3}), workdir)
    return workdir


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its status, output and errors."""
    monkeypatch.setattr(main, "keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main.main(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def own_registry(monkeypatch):
    """Forgets a test's plug-ins after it. Gives a function that does so earlier."""
    for field in registry.FIELDS:
        registry.names(field)  # The built-in parts register only once, so they must be kept.
    built_in = dict(registry._entries)
    monkeypatch.setattr(registry, "_entries", dict(built_in))
    monkeypatch.setattr(sys, "path", list(sys.path))
    path, modules = set(sys.path), set(sys.modules)

    def forget():
        registry._entries = dict(built_in)
        folders = tuple(set(sys.path) - path)
        for name in set(sys.modules) - modules:
            if str(vars(sys.modules[name]).get("__file__")).startswith(folders):
                del sys.modules[name]

    yield forget
    forget()
