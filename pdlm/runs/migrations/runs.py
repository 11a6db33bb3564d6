"""What it takes to open and continue a run that an earlier release began.

That is the versions of `config.json`, the values that those releases ran with, and their way of
reading a corpus.
"""

import copy
from collections.abc import Callable
from pathlib import Path

from pdlm.config import Config, find, load_config
from pdlm.data import Corpus, Vocabulary, sources
from pdlm.errors import UserError
from pdlm.runs.checkpoints import Checkpoint
from pdlm.runs.migrations.format import Format, Stored
from pdlm.runs.migrations.reading import without_legacy_format
from pdlm.system import say

Values = dict[str, object]  # by dotted name

_RELEASE_OF_VERSION_1 = "0.2"  # 0.1 had the same defaults and presets, as far as it had them.

# The defaults of 0.2 that have changed, and what it did where it had no field yet.
_DEFAULTS_OF_0_2: Values = {
    "data.guard_splits": False,
    "data.long_records": "split",
    "data.subword_encoding": "parts",
    "data.word_dropout": False,
    "model.unigram_bias": False,
    "optimizer.moment_floor": 0.0,
    "optimizer.warmup_share": None,
    "monitor": "calibrated",
    "fit_window": False,
}
_QUICK_OF_0_2: Values = {
    "model.output_scale": 1.0,
    "loss.divergence": "gamma",
    "loss.power": 1.5,
    "optimizer.clip_norm": 1.0,
}
_PRESETS_OF_0_2: dict[str | None, Values] = {
    "quick": _QUICK_OF_0_2
    | {"loss.samples": 512, "loss.distortion": 1.0, "optimizer.learning_rate": 0.008},
    "hour": _QUICK_OF_0_2 | {"model.activation_penalty": 1.75, "model.temporal_penalty": 1.5},
}


def config_as_begun(config: Config, stored: Config, release: str) -> Config:
    """Returns a command's config as it was in the release that began the `stored` run.

    A field that the user has left to the preset gets the value that the preset had then.
    """
    config = copy.deepcopy(config)
    if release != _RELEASE_OF_VERSION_1:
        return config
    origin = config.origin
    preset = load_config(origin.preset) if origin.preset else Config()
    for name, value in (_DEFAULTS_OF_0_2 | _PRESETS_OF_0_2.get(origin.preset, {})).items():
        field = find(config, name)
        is_left_to_preset = name not in origin.given and field.value == find(preset, name).value
        if is_left_to_preset and find(stored, name).value == value:
            field.assign(value)
    return config


def corpus_as_trained(
    load: Callable[[Config], Corpus], config: Config, checksum: str
) -> tuple[Config, Corpus]:
    """Returns a config and its corpus, read as a stored run with this checksum read it.

    Earlier releases read some files differently. If only such a reading gives the checksum, the
    config comes back with it in `data.read_as`. If none does, the caller finds a corpus with
    another checksum.
    """
    outcomes: list[Corpus | UserError] = []
    for release in dict.fromkeys([config.data.read_as, *sources.READINGS]):
        as_read = _with_reading(config, release)
        try:
            corpus = load(as_read)
        except UserError as error:
            outcomes.append(error)
            continue
        if corpus.checksum == checksum:
            if release and release != config.data.read_as:
                say(f"Note: this run goes on reading its files as pdlm {release} did.")
            return as_read, corpus
        outcomes.append(corpus)
    if isinstance(outcomes[0], Corpus):
        return config, outcomes[0]
    raise UserError(
        f"{outcomes[0]} A stored run needs the very text that it was trained on, which "
        "data.source may name in any file or format."
    ) from outcomes[0]


def without_earlier_reading(config: Config) -> Config:
    """Returns the config of a new run, which may have come from an older run's `config.json`."""
    if config.data.read_as:
        say(f"Note: a new run reads its files as this pdlm does, not as {config.data.read_as}.")
    return _with_reading(config, None)


def _with_reading(config: Config, release: str | None) -> Config:
    config = copy.deepcopy(config)
    config.data.read_as = release
    return config


def with_teacher_checksum(checksums: dict[str, str], latest: Checkpoint | None) -> dict[str, str]:
    """Returns a run's `sources` with its teacher's checksum, which 0.2 kept only in checkpoints."""
    if latest and "teacher_checksum" in latest.arrays:
        return checksums | {"distill.teacher": str(latest.arrays["teacher_checksum"])}
    return checksums


def with_values_of_0_2(config: Stored) -> Stored:
    """Returns a stored config, with the values that it ran with in the fields that it lacks."""
    config = config | {"data": without_legacy_format(config["data"])}
    for name, value in _DEFAULTS_OF_0_2.items():
        section, _, field = name.rpartition(".")
        if section:
            config[section] = {field: value} | config.get(section, {})
        else:
            config.setdefault(field, value)
    return config


def _to_version_2(stored: Stored) -> Stored:
    stored = with_values_of_0_2(stored)
    # 0.2 calibrated every run. That is kept for a run on words, which can only have gone on from
    # another run, and not for what may be a published model.
    is_on_words = stored["data"].get("tokenizer", "words") == "words"
    calibrated = stored.get("init_from") is None or is_on_words
    loss = {"calibrated": calibrated} | stored.get("loss", {})
    first_launch = {"begun_with": _RELEASE_OF_VERSION_1, "sources": {}, "decided": []}
    return stored | first_launch | {"loss": loss}


RUN_FORMAT = Format(migrations=(_to_version_2,))


def is_older_encoder_copy(copy: Path) -> bool:
    """Returns whether a tagger's copy of its encoder is a published model as pdlm 0.1 read it.

    That release cut special tokens and applied no attention dropout. A run that began so goes on
    with its copy, since the original would now be read otherwise.
    """
    vocabulary = copy / "vocabulary.json"
    if not vocabulary.is_file() or (copy / "published.json").exists():
        return False
    return not Vocabulary.from_json(vocabulary.read_bytes()).words  # as only a published one has
