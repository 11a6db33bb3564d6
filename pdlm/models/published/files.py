"""The files of a published model, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.data import TOKENIZER_FILE, SubwordTokenizer
from pdlm.errors import UserError, os_errors
from pdlm.system import library

_WEIGHTS = "model.safetensors"


class ModelFiles:
    """`name` is an absolute folder, or else a name on the hub, whose own cache keeps the files."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        """A file's path, once it is fetched; `None` if the model has no such file."""
        if Path(self.name).is_absolute():
            return path if (path := Path(self.name, file)).is_file() else None
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # The client passes on the errors of several libraries.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_offline:
                return None
            raise UserError(
                f"{self.name} is no folder here, and its {file} cannot be fetched from the "
                f"Hugging Face hub ({type(error).__name__}). Check the name and the network, or "
                "give a folder."
            ) from error

    def json(self, file: str) -> dict[str, Any]:
        """A file's object; an empty one if there is no such file."""
        if (path := self.find(file)) is None:
            return {}
        try:
            with os_errors(f"read {path}", "Check its permissions."):
                return {**json.loads(path.read_bytes())}
        except (ValueError, TypeError) as error:
            raise self.damaged(file) from error

    def damaged(self, file: str) -> UserError:
        return UserError(f"The {file} of {self.name} is damaged. Fetch the model again.")

    def tensors(self) -> dict[str, np.ndarray]:
        """The weights by name, from one file or from shards."""
        names = [_WEIGHTS]
        if not self.find(_WEIGHTS):
            names = sorted(set(self.json(f"{_WEIGHTS}.index.json").get("weight_map", {}).values()))
        if not names:
            raise UserError(
                f"{self.name} has no {_WEIGHTS}, and pdlm loads no pickled weights. Convert it "
                "with transformers' save_pretrained."
            )
        tensors, load = dict[str, np.ndarray](), library("safetensors.numpy").load_file
        for name in names:
            path = self.find(name) if re.fullmatch(r"[\w.-]+", str(name)) else None
            try:
                tensors |= load(path)
            except Exception as error:  # A missing shard, or the library's own type.
                raise self.damaged(name) from error
        return tensors

    def pieces(self, is_bert: bool) -> SubwordTokenizer:
        """The tokenizer: from its own file, or else from the older vocabulary files."""
        tokenizers, file = library("tokenizers"), TOKENIZER_FILE
        try:
            if path := self.find(file):
                return SubwordTokenizer(path.read_text(encoding="utf-8"))
            if is_bert and (path := self.find(file := "vocab.txt")):
                options = self.json("tokenizer_config.json")
                built = tokenizers.BertWordPieceTokenizer(
                    str(path),
                    lowercase=options.get("do_lower_case", True),
                    strip_accents=options.get("strip_accents"),
                    handle_chinese_chars=options.get("tokenize_chinese_chars", True),
                )
                return SubwordTokenizer(built.to_str())
            if (path := self.find(file := "vocab.json")) and (merges := self.find("merges.txt")):
                built = tokenizers.ByteLevelBPETokenizer(str(path), str(merges))
                edges = [(token, built.token_to_id(token)) for token in ("</s>", "<s>")]
                built.post_processor = tokenizers.processors.RobertaProcessing(*edges)
                return SubwordTokenizer(built.to_str())
        except UserError:
            raise
        except Exception as error:  # The library raises no narrower type.
            raise self.damaged(file) from error
        raise UserError(
            f"{self.name} has no {TOKENIZER_FILE}. Save its tokenizer there with transformers' "
            "save_pretrained."
        )
