"""Writes the stored run of the current format version: `python -m tests.runs.make_stored_run`."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pdlm
from pdlm.runs.folder import FORMAT_VERSION
from tests.support import RECIPE, small_config, write_corpus

LINES = ["w1 w2 w3", "", "Café never-seen w7"]
# Averaged parameters and bigram calibration, so that all of the format is in use.
FIELDS = RECIPE | {
    "model.features": 4,
    "model.hidden": 3,
    "data.lowercase": True,
    "loss.divergence": "gamma",
    "loss.power": 1.3,
    "loss.estimator": "sampled_softmax",
    "loss.noise": "bigram",
    "optimizer.learning_rate": 30,
    "epochs": 5,
}


def main():
    target = Path(__file__).parent / "stored" / f"version-{FORMAT_VERSION}"
    if target.exists():
        sys.exit(f"{target} exists, and a released format's run never changes.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        pdlm.train(small_config(write_corpus(Path("corpus")), FIELDS), "run")
        stored = json.loads(Path("run/config.json").read_text())
        stored["data"]["source"] = "corpus"  # The scratch folder's path is left out,
        for marker in Path("run").rglob("commit_success.txt"):  # here and in Orbax's marker.
            marker.write_text("")
        Path("run/config.json").write_text(json.dumps(stored, indent=2) + "\n")
        shutil.copytree("run", target, ignore=shutil.ignore_patterns(".lock", "tensorboard"))
    scores = pdlm.load(target).score(LINES)
    target.with_suffix(".json").write_text(
        json.dumps(dict(zip(LINES, scores, strict=True)), indent=2) + "\n"
    )


if __name__ == "__main__":
    main()
