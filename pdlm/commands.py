"""Which commands train and read each kind of model, for sending a user to the right one."""

from typing import NamedTuple

from pdlm.config import ENCODERS, LANGUAGE_MODELS, TAGGERS, WORD_VECTORS, Config
from pdlm.errors import UserError


class _Group(NamedTuple):
    """How messages speak of the kinds of model that share a command."""

    name: str
    trainer: str
    reader: str
    presets: str


_GROUPS: dict[tuple[str, ...], _Group] = {
    LANGUAGE_MODELS: _Group("a language model", "train", "evaluate", "quick or lbl"),
    WORD_VECTORS: _Group(
        "word vectors", "vectors train", "vectors evaluate", "skipgram, cbow or ppmi_svd"
    ),
    ENCODERS: _Group("an encoder", "encoder train", "encoder encode", "elmo or bert"),
    TAGGERS: _Group(
        "a tagger",
        "tagger train",
        "tagger predict",
        "words, characters, tagger_elmo or tagger_bert",
    ),
}


def group_of(config: Config) -> tuple[str, ...]:
    """The kinds of model that share a command with this one."""
    return next(kinds for kinds in _GROUPS if config.model.kind in kinds)


def require_kind(config: Config, kinds: tuple[str, ...], workdir: object = None) -> None:
    """Refuses a config, or the stored run in `workdir`, that belongs to another command."""
    kind = config.model.kind
    if kind in kinds:
        return
    found, wanted = _GROUPS[group_of(config)], _GROUPS[kinds]
    if workdir:
        raise UserError(
            f"{workdir} holds {found.name} (model.kind={kind}), not {wanted.name}. Give a folder "
            f"of `pdlm {wanted.trainer}`, or read this one with `pdlm {found.reader}`."
        )
    raise UserError(
        f"model.kind={kind} gives {found.name}, not {wanted.name}. Use `pdlm {found.trainer}`, or "
        f"a preset such as {wanted.presets}."
    )
