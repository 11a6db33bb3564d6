"""Fitting a transformer's window to its records, so that each answer sees its prompt."""

from typing import NamedTuple

import numpy as np

from pdlm.config import Config
from pdlm.data import Corpus, Mask, SubwordText
from pdlm.errors import UserError
from pdlm.language.sources import open_source

# A longer record without a prompt is a document, and not worth the memory of reading it whole.
_LONGEST_WITHOUT_PROMPT = 1024


class Fit(NamedTuple):
    """How the training records are read."""

    window: int
    is_long: Mask  # for each record, whether it is longer than that; empty for plain text


def fit_records(config: Config, corpus: Corpus) -> Fit:
    """Returns the window that a run trains with. Refuses to cut an answer from its prompt."""
    if not (isinstance(corpus, SubwordText) and corpus.has_records):
        return Fit(config.window, np.zeros(0, bool))
    lengths = corpus.examples("train").lengths
    most = _widest_window(config)
    window = int(lengths[lengths <= most].max(initial=config.window))
    is_long = lengths > window
    has_prompts = config.data.prompt_field is not None
    cuts_an_answer = has_prompts and is_long.any() and config.data.long_records == "auto"
    if cuts_an_answer or (is_long.all() and config.data.long_records == "drop"):
        raise _refusal(config, lengths, most)
    return Fit(window, is_long)


def _refusal(config: Config, lengths: np.ndarray, window: int) -> UserError:
    count = np.sum(lengths > window)
    positions = config.transformer.positions
    limit = f"the model's {window:,} positions" if window == positions else f"window={window}"
    fixes = []
    if positions is None or lengths.max() <= positions:
        fixes.append(f"window={lengths.max()}")
    if count < len(lengths):
        fixes.append("data.long_records=drop, to leave them out")
    fixes.append("data.long_records=split, to train on parts that do not see their prompt")
    return UserError(
        f"{count:,} of {len(lengths):,} training records are longer than {limit}, and the longest "
        f"has {lengths.max():,} tokens. Shorten them, or set {', or '.join(fixes)}."
    )


def _widest_window(config: Config) -> int:
    if not config.fit_window:
        return config.window
    limits = [config.transformer.positions or config.window]
    if config.data.prompt_field is None:
        limits.append(_LONGEST_WITHOUT_PROMPT)
    if config.distill.teacher is not None:
        teacher = open_source(config.distill.teacher, "distill.teacher").config
        limits.append(teacher.transformer.positions or teacher.window)
    return max(min(limits), config.window)


def describe_fit(config: Config, corpus: Corpus) -> list[str]:
    """Returns lines on a window that has grown, and on the records that it does not hold."""
    window, is_long = fit_records(config, corpus)
    lines = []
    if window != config.window:
        lines.append(f"The window is {window:,} tokens, to hold the records whole (fit_window).")
    if is_long.any():
        fate = "left out" if config.data.long_records == "drop" else "read in parts"
        lines.append(
            f"{is_long.sum():,} of {len(is_long):,} training records are longer than the window "
            f"of {window:,} tokens, and are {fate}."
        )
    return lines
