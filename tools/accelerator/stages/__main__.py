"""A stage's own process: `python -m tools.accelerator.stages NAME REPORT`."""

import importlib
import sys
from pathlib import Path

from tools.accelerator.report import Report
from tools.accelerator.stages import Stage

if __name__ == "__main__":
    name, report = sys.argv[1], Report(Path(sys.argv[2]))
    print(f"==== {name}")
    content = report.read()
    stage = Stage(name, report, content["reduced"], content["picked_tests"])
    importlib.import_module(f"tools.accelerator.stages.{name}").run(stage)
