"""Every command and code block of the README and the docs runs."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from pdlm.config import fields
from pdlm.config.presets import load_config
from tests.encoders import toys
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "WORKSPACE.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(script):
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    return [line[1:] for line in lines if line]


def run(cli, monkeypatch, line):
    """What a command prints, which may be the end of a pipe from `echo`."""
    if "|" in line:
        text, _, _, *line = line
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    status, out, err = cli(*line)
    assert status == 0, err
    return out


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in ("README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_make_targets_and_quickstart_at_tiny_size(clone, corpus, cli):
    recipes = {}
    for line in blocks(ROOT / "README.md", "sh")[0].splitlines():
        _, target = shlex.split(line, comments=True)
        dry_run = ["make", "--dry-run", "--no-print-directory", "-C", ROOT, target]
        recipes[target] = shlex.split(subprocess.check_output(dry_run, text=True).splitlines()[-1])
    assert recipes.pop("test")[0].endswith("/pytest")
    ((_, *arguments),) = recipes.values()
    status, out, _ = cli(*arguments, f"--config.data.source={corpus}", "--config.model.features=8")
    shown = blocks(ROOT / "README.md", "text")[0]
    assert status == 0 and out.split()[:6] == shown.split()[:6]


def test_the_readmes_commands(clone, cli, monkeypatch):
    lines = commands(blocks(ROOT / "README.md", "sh")[1])
    printed = "".join(run(cli, monkeypatch, line) for line in lines)
    assert printed.count("Perplexity") == 2 and "\tsmall" in printed


def test_the_readmes_studies(clone, cli, monkeypatch):
    # Other tests train and draw. Here only the flags are at stake.
    monkeypatch.setattr("pdlm.study.sweep.run.work", lambda folder: None)
    monkeypatch.setattr("pdlm.study.search.run._search", lambda *arguments: {})
    monkeypatch.setattr("pdlm.study.sweep.timing.Timer.seconds", lambda *arguments: 60)
    lines = commands(blocks(ROOT / "README.md", "sh")[2])
    done = [cli(*line, *["--json"] * (line[0] == "search")) for line in lines]
    assert [status for status, _, _ in done] == [0] * 4
    assert "6 pending" in done[0][1] and "51 runs to go: about 51.0 min" in done[3][1]
    assert Path("runs/grid/report/index.html").exists()


def test_the_readmes_vectors(clone, cli):
    script = blocks(ROOT / "README.md", "sh")[3]
    assert [cli(*line)[0] for line in commands(script)] == [0] * 3
    assert Path("runs/words.png").exists()


def test_the_readmes_encoders(clone, cli, monkeypatch):
    (script,) = blocks(ROOT / "README.md", "sh")[4:]
    toys.write_treebank(Path("TREEBANK"))
    small = {
        "encoder": toys.FIELDS["elmo"] | {"model.layers": 1},
        "tagger": toys.FIELDS["characters"],
    }
    for line in commands(script):
        sizes = small[line[0]] | {"max_steps": 1} if "train" in line else {}
        out = run(cli, monkeypatch, [*line, *(f"--config.{k}={v}" for k, v in sizes.items())])
    assert Path("runs/vectors.npz").exists() and "\n4\tsmall\t_\t" in out


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.name) for page in PAGES for code in blocks(page, "python")]
)
def test_python_blocks(clone, code):
    names = {}
    exec(code, names)
    arrays = [value for value in names.values() if isinstance(value, jax.Array)]
    assert all((array == array).all() for array in arrays)  # no NaN


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_fields_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    known = {one.name for one in fields.settings(load_config())}
    sections = "|".join({name.split(".")[0] for name in known if "." in name})
    assert set(re.findall(rf"`((?:{sections})\.(?!txt|safet)\w+)[`=]", text)) <= known
