"""Every format version has stored folders, which `tests/release` reads; others are refused."""

import json
import shutil

import pytest

import pdlm
from pdlm.runs.migrations import RUN_FORMAT
from tests.release.folders import OPEN, STORED
from tests.support import metrics

every_version = pytest.mark.parametrize("version", range(1, RUN_FORMAT.version + 1))


@every_version
def test_every_format_has_its_stored_folders(version):
    missing = [name for name in OPEN if not (STORED / f"version-{version}" / name).is_dir()]
    assert not missing, "Run `python -m tests.release.make_folders`."


@every_version
def test_a_stored_run_continues(version, corpus, tmp_path):
    run = shutil.copytree(STORED / f"version-{version}" / "lstm", tmp_path / "run")
    before = metrics(run)
    pdlm.train(
        pdlm.load_config(run / "config.json", {"data.source": corpus, "epochs": len(before) + 1}),
        run,
    )
    *kept, added = metrics(run)
    assert kept == before and added["averaging"]
    assert added["valid_perplexity"] == pytest.approx(before[-1]["valid_perplexity"], rel=0.2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", json.dumps({"format_version": RUN_FORMAT.version + 1}), "Upgrade pdlm"),
        (
            "config.json",
            '{"format_version": 1, "data": {}, "loss": {"novel": 1}}',
            "no config field loss.novel",
        ),
        ("config.json", "[", "config.json is damaged"),
        ("vocabulary.json", "", "vocabulary.json is damaged"),
        ("vocabulary.json", '{"words": ["a"], "counts": [1]}', "is not this run's"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(run_copy, name, content, message):
    (run_copy / name).write_text(content)
    with pytest.raises(pdlm.UserError, match=message):
        pdlm.load(run_copy)
