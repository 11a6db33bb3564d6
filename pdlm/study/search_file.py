"""`search.json`, which holds a search's trials so far and, once it has ended, its outcome."""

import contextlib
import json
from pathlib import Path

from pdlm.errors import UserError
from pdlm.runs import reading
from pdlm.study.fair import UNTRAINED_UNK, has_untrained_unk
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
        # Without a record, only its content can say whose the file is.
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
        state = _read(path) if path else None
        if state and self._turned_on_unk(state):
            state.pop("temperature_verdict", None)
            state["verdict"] = "no_fair_figure"
            state["summary"] = (
                f"No winner can be named. {UNTRAINED_UNK}, and this search counted those words. "
                "Search again in a new --workdir."
            )
        return state

    def try_to_read(self) -> JsonObject | None:
        """Does what `read` does, but returns `None` for a damaged file."""
        with contextlib.suppress(UserError):
            return self.read()
        return None

    def write(self, state: JsonObject) -> None:
        """Stores the state, unless the file holds all of it, as it does while a search resumes."""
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

    def _turned_on_unk(self, state: JsonObject) -> bool:
        """Returns whether a verdict was reached without regard to an untrained `<unk>`."""
        if "verdict" not in state or "untrained_unk" in state:
            return False
        return has_untrained_unk(self._folder.run(self._folder.plan().points[0]))


def _holds(stored: JsonObject, state: JsonObject) -> bool:
    if "verdict" in state or "verdict" in stored:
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
