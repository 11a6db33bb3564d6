"""The report's three files, from whatever the runs have saved."""

import contextlib
from pathlib import Path

from pdlm.errors import os_errors
from pdlm.study import StudyFolder
from pdlm.study.report.runs import Run
from pdlm.system import files
from tools.replicate import boxes, curves, table, text

TEXT, CURVES, DATA = "replication.md", "replication.png", "replication.json"


def write(folder: StudyFolder, out: Path) -> str:
    """Writes the text, the curves and the figures behind them, and returns the text."""
    config, runs, boxes_so_far = folder.plan().base, table.read(folder), boxes.read(folder)
    report = text.describe(config, runs, boxes_so_far)
    data = {
        "boxes": [box._asdict() for box in boxes_so_far],
        "runs": [_entry(run) for run in runs if run.status != "pending"],
    }
    with writing(out):
        if epochs := max((len(run.rows) for run in runs if not run.error), default=0):
            hardware = dict.fromkeys(box.hardware for box in boxes_so_far)
            title = f"Up to epoch {epochs} of {config.epochs}. " + "; ".join(hardware)
            files.write_bytes(out / CURVES, curves.draw(runs, title))
            picture = f"![Each run's validation perplexity by epoch]({CURVES})"
        else:
            files.remove(out / CURVES)  # It would be of other runs.
            picture = "There are no curves until an epoch has finished."
        files.write_json(out / DATA, data)
        page = f"# Table 5 on the Penn Treebank\n\n{report}\n{picture}\n"
        files.write_bytes(out / TEXT, page.encode())
    return report


def writing(out: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns a failure to write into a `UserError`."""
    return os_errors(f"write the report to {out}", "Name another folder with OUT=.")


def _entry(run: Run) -> dict[str, files.Json]:
    """Returns a run's figures, which must outlast a borrowed machine and its checkpoints."""
    return {
        "name": run.name,
        "status": run.status,
        "error": run.error or None,
        "step": table.saved_step(run),
        "epochs": [{k: v for k, v in row.items() if k != "valid_buckets"} for row in run.rows],
        "valid": run.valid,
        "test": run.test,
    }
