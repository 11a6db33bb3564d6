"""The versions of `study.json`."""

from pdlm.runs.migrations.format import Format

STUDY_FORMAT = Format(migrations=())
