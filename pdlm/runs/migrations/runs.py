"""The versions of a run's `config.json`, and the values that earlier releases ran with."""

from pdlm.runs.migrations.format import Format, Stored
from pdlm.runs.migrations.reading import without_legacy_format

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
    "quick": _QUICK_OF_0_2 | {"loss.samples": 512, "loss.distortion": 1.0},
    "hour": _QUICK_OF_0_2 | {"model.activation_penalty": 1.75, "model.temporal_penalty": 1.5},
}


def earlier_values(release: str, preset: str | None) -> Values:
    """Returns what a preset had in a release, for the fields in which it has changed since."""
    if release != _RELEASE_OF_VERSION_1:
        return {}
    return _DEFAULTS_OF_0_2 | _PRESETS_OF_0_2.get(preset, {})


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
