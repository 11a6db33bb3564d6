"""The stages. Each module's `run(stage)` notes what it finds, and fails by `sys.exit(reason)`."""

import dataclasses

from tools.accelerator.report import Report


@dataclasses.dataclass(frozen=True)
class Stage:
    """The settings of a stage, which runs in a scratch copy of the project."""

    name: str
    report: Report
    reduced: bool
    picked_tests: str

    def note(self, **facts: object) -> None:
        """Writes facts to the report at once. `summary` is the one that is printed."""
        self.report.note(self.name, **facts)
