"""`search.json`, which holds a search's trials so far and, once it has ended, its outcome."""

import contextlib
import json
from pathlib import Path

from pdlm.errors import UserError
from pdlm.runs import reading
from pdlm.study.folder import StudyFolder
from pdlm.study.own_files import OwnFiles, note_kept
from pdlm.study.plan import JsonObject
from pdlm.system import to_json

_NAME = "search.json"
_RECORD = ".search.written.json"
_TRIAL_KEYS = {
    "name",
    "family",
    "power",
    "status",
    "steps",
    "value",
    "minus_kl",
    "overall_minus_kl",
}


class SearchFile:
    """Reads and writes the file. If a user's file has its name, it is `search.new.json`."""

    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder
        self._has_noted = False
        # pdlm 0.1 kept no record of this file, so there only its content can say whose it is.
        unrecorded = [_NAME] if _try_to_read(folder.path / _NAME) else []
        self._files = OwnFiles(folder.path, _RECORD, unrecorded)

    def start(self) -> None:
        """Begins a new search, for which any `search.json` without a record is the user's."""
        with self._folder.writing():
            own = OwnFiles(self._folder.path, _RECORD)
            if not own.has_record:
                own.replace({})

    def read(self) -> JsonObject | None:
        """Returns the stored state, or `None` if no trial has ended."""
        path = self._files.find(_NAME)
        return _read(path) if path else None

    def write(self, state: JsonObject) -> None:
        """Stores the state, unless the file already holds all of it.

        A search resumes by going through its trials again. Its verdict stays stored meanwhile.
        """
        text = to_json(state, indent=2) + "\n"
        path = self._files.find(_NAME)
        stored = _try_to_read(path) if path else None
        if stored and _holds(stored, json.loads(text)):
            return
        with self._folder.writing():
            written = self._files.replace({_NAME: text.encode()})[_NAME]
        if not self._has_noted:
            note_kept(self._folder.path / _NAME, written)
        self._has_noted = True


def _holds(stored: JsonObject, state: JsonObject) -> bool:
    if "verdict" in state:
        return stored == state
    return stored["trials"][: len(state["trials"])] == state["trials"]


def _read(path: Path) -> JsonObject:
    with reading(path) as content:
        state = json.loads(content)
        has_keys = {"target", "steps_per_run"} <= state.keys()
        if not has_keys or not all(trial.keys() >= _TRIAL_KEYS for trial in state["trials"]):
            raise ValueError("not the state of a search")
        return state


def _try_to_read(path: Path) -> JsonObject | None:
    with contextlib.suppress(UserError):
        return _read(path)
    return None
