"""`pdlm status`: how far a run, a sweep or a search has come. It only reads."""

from pdlm.study.status.summary import status

__all__ = ["status"]
