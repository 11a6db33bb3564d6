"""Published checkpoints, read into pdlm's own config and parameters."""

from pdlm.models.published.bert import read_bert
from pdlm.models.published.files import ModelFiles

__all__ = ["ModelFiles", "read_bert"]
