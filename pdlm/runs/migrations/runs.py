"""The versions of a run's `config.json`."""

from pdlm.runs.migrations.format import Format

RUN_FORMAT = Format(migrations=())
