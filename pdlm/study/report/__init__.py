"""Tables, figures and a page for a run, a sweep or a search."""

from pdlm.study.report.search_tables import search_tables
from pdlm.study.report.write import report

__all__ = ["report", "search_tables"]
