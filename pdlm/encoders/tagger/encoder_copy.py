"""The copy of its encoder that a tagger keeps in its run folder."""

import json
import os
from pathlib import Path

from pdlm.data import TOKENIZER_FILE
from pdlm.encoders._network import Network
from pdlm.encoders.bert.network import PUBLISHED_FILE
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import files

ENCODER_FOLDER = "encoder"
SPARE_FOLDER = "encoder-copy"  # for the copy, where the user's own folder has the other name

_FILES_OF_A_COPY = {"config.json", "vocabulary.json", "checkpoints", TOKENIZER_FILE, PUBLISHED_FILE}


def copy_name(run: Path) -> str:
    """Returns the name of the folder that holds a run's copy."""
    return SPARE_FOLDER if (run / SPARE_FOLDER).exists() else ENCODER_FOLDER


def keep_copy(run: Path, network: Network) -> None:
    """Makes sure that a run has a copy of `network`. It replaces nothing but an earlier copy."""
    for folder in (run / copy_name(run), run / SPARE_FOLDER):
        fingerprint = _fingerprint_of_copy(folder)
        if fingerprint == network.fingerprint:
            return
        if fingerprint is not None or not os.path.lexists(folder):
            files.remove(folder)
            network.save(folder)
            return
    raise UserError(
        f"{run / SPARE_FOLDER} is not as pdlm wrote it, and the tagger would write over it. Move "
        "it, or choose another --workdir."
    )


def has_older_reading(copy: Path) -> bool:
    """Returns whether this is a published model as pdlm 0.1 read it.

    That version cut special tokens and applied no attention dropout. A run that began so goes on
    with its copy, since the original would now be read otherwise.
    """
    if _fingerprint_of_copy(copy) is None or (copy / PUBLISHED_FILE).exists():
        return False
    return len(RunFolder(copy).vocabulary()) == 0  # Only a published model has none.


def _fingerprint_of_copy(folder: Path) -> str | None:
    """Returns the fingerprint that `Network.save` recorded, or `None` for any other folder."""
    try:
        corpus = json.loads((folder / "config.json").read_bytes())["corpus"]
        names = {path.name for path in folder.iterdir()}
    except (OSError, ValueError, KeyError, TypeError):
        return None
    is_copy = list(corpus) == ["checksum"] and names <= _FILES_OF_A_COPY
    return corpus["checksum"] if is_copy else None
