"""How `pdlm train` trains a language model, and the kinds that `model.kind` chooses among.

Each kind names a network of `pdlm.models`, and the task that feeds it. They are at the end.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pdlm import limits, registry
from pdlm.config import Config, all_fields
from pdlm.data import TOKENIZER_FILE, Corpus, SubwordVocabulary, named, paths, sources
from pdlm.errors import PluginError, UserError, did_you_mean
from pdlm.evaluation import Results
from pdlm.language.exam import LanguageExam
from pdlm.language.kind import LanguageKind
from pdlm.language.log_bilinear_task import LogBilinearTask
from pdlm.language.long_records import describe_fit
from pdlm.language.on_policy import check_on_policy, transformer_task
from pdlm.language.sources import inherit_fields, initial_values, language_corpus, source_params
from pdlm.language.task import StreamTask, check_long_enough
from pdlm.language.whole_records import check_records
from pdlm.losses import Estimator
from pdlm.models import (
    AWDLSTM,
    INITIAL_STDDEV,
    CausalModel,
    LogBilinear,
    SlidingDecoder,
    eval_window,
    max_positions,
)
from pdlm.objective import reads_two_words
from pdlm.runs import HELD_OUT, RunFolder
from pdlm.system import hosts, time_box
from pdlm.training import (
    Member,
    OnMetrics,
    check_callback,
    input_table,
    notes,
    report_devices,
    resolve_config,
    tell,
    train_and_evaluate,
    train_together,
)

# The fields of `model` that pdlm itself reads, whatever the network.
_ALWAYS_READ = tuple(
    f"model.{name}"
    for name in ("kind", "features", "tied", "vectors", "unigram_bias", "output_scale")
)
_SECTIONS = ("corruption", "distill", "answers")
_OPTIMIZER_RATES = ("optimizer.learning_rate", "optimizer.weight_decay")
# A user's model may branch on a dropout rate, so only the built-in ones are given traced rates.
_DROPOUT_RATES = tuple(
    f"model.{name}_dropout" for name in ("row", "input", "hidden", "output", "weight")
)


def train(
    config: Config | str,
    workdir: str | os.PathLike[str],
    *,
    on_metrics: OnMetrics | None = None,
    max_minutes: float | None = None,
) -> Results:
    """Trains a language model, or continues the run that `workdir` holds.

    Args:
        config: A `Config`, or a name that `load_config` takes.
        workdir: The run folder.
        on_metrics: Is called with each new row of `metrics.jsonl`, once that is saved. With several
            hosts, only process 0 calls it.
        max_minutes: Stops in that time, with a checkpoint. The same call then continues the run.

    Returns:
        `{"valid": result, "test": result}` of the best checkpoint, as in `results.json`.
        It is `{}` if the time ran out first.

    Raises:
        UserError: For bad input, or a run that diverged or could not be saved.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving a checkpoint.
    """
    check_callback(on_metrics)
    with time_box.limited(max_minutes):
        return fit(config, workdir, on_metrics=on_metrics)
    return {}


def fit(
    config: Config | str,
    workdir: str | os.PathLike[str],
    splits: Sequence[str] = HELD_OUT,
    on_metrics: OnMetrics | None = None,
) -> Results:
    """Trains as `train` does, and returns the results of `splits` alone."""
    config, corpus, folder = _prepare(config, workdir)
    results = train_and_evaluate(config, corpus, folder, splits, on_metrics)
    _warn_if_useless(results, corpus)
    return results


def fit_together(
    runs: Sequence[tuple[Config, Path]],
    splits: Sequence[str],
    on_end: Callable[[int, Results | UserError], None],
) -> None:
    """Trains as `fit` does, but side by side, where runs can share one compiled step.

    Args:
        runs: Each run's config and folder.
        splits: Those to evaluate.
        on_end: Is called as each run ends, with its index and its results or its own error.

    Raises:
        TooMany: If a population does not fit in memory.
    """

    def end(index: int, corpus: Corpus, outcome: Results | UserError) -> None:
        if not isinstance(outcome, UserError):
            _warn_if_useless(outcome, corpus)
        on_end(index, outcome)

    members: list[Member] = []
    with notes.without_repeats():
        for index, (config, workdir) in enumerate(runs):
            try:
                config, corpus, folder = _prepare(config, workdir)
            except UserError as error:
                on_end(index, error)
            else:
                on_own_end = functools.partial(end, index, corpus)
                members.append(Member(config, corpus, folder, on_own_end))
    train_together(members, splits)


def _prepare(
    config: Config | str, workdir: str | os.PathLike[str]
) -> tuple[Config, Corpus, RunFolder]:
    """Completes a run's config and loads its corpus, and refuses what cannot be trained."""
    with hosts.together():
        folder = RunFolder(workdir)
        config = resolve_config(config, folder)
        kind = LanguageKind.of(config)
        report_devices(config)
        config, corpus = kind.corpus_in(config, folder)
        check_long_enough(config, corpus)
        check_on_policy(config, corpus)
        kind.check_corpus(config, corpus)
        if not folder.holds_work():  # A refusal must come before the folder is made.
            kind.exam(config, corpus, folder)
        if isinstance(corpus.vocabulary, SubwordVocabulary):
            folder.protect(TOKENIZER_FILE)
    return config, corpus, folder


def _corpus(config: Config) -> Corpus:
    """Returns a run's corpus. One that pdlm generates has the wrong records of `corruption`."""
    generated = named.generated(config.data.source)
    wrong = config.corruption
    if generated and wrong.share:
        by_split = generated.write(paths.Mistakes(wrong.share, wrong.pattern == "systematic"))
        folder = str(by_split["train"].parent)
        data = dataclasses.replace(sources.resolve(config.data), source=folder)
        config = dataclasses.replace(config, data=data)
    return language_corpus(config)


def _warn_if_useless(results: Results, corpus: Corpus) -> None:
    words = len(corpus.vocabulary)
    valid = results.get("valid", {})
    perplexity = valid.get("tempered_known_perplexity") or valid.get("calibrated_perplexity")
    if perplexity and perplexity > words:
        tell(
            f"Warning: this model is worse than guessing evenly among its {words:,} words. If the "
            "text is long enough, try a lower optimizer.learning_rate or another objective."
        )


def causal_kind(
    name: str,
    model: Callable[[Config], CausalModel],
    *,
    reads: Iterable[str] | None = None,
    reads_spellings: bool = False,
) -> LanguageKind:
    """Returns a kind of language model, for `pdlm.register`.

    The kind then has every objective, training on several devices, resuming, sweeps, searches,
    buckets, calibration, scoring and generation. `examples/own_model.py` makes one.

    Args:
        name: Its value of `model.kind`.
        model: Builds the `CausalModel` from the run's `Config`. A Flax module whose one field is
            the config will do.
        reads: The fields that the model reads, such as "model.layers". A run then warns of any
            other field of `model` that is set. By default it warns of none.
        reads_spellings: Lets `characters.encoder` and `characters.affixes` append each word's
            spelling to its vector, which is then wider than `model.features`.
    """
    kind = LanguageKind(
        name,
        model=model,
        task=StreamTask,
        train=train,
        fit=fit,
        corpus=_corpus,
        exam=LanguageExam,
        inherit=inherit_fields,
        source_params=source_params,
        initial_values=initial_values,
        word_table=input_table,
        sections=(*_SECTIONS, "characters") if reads_spellings else _SECTIONS,
        ignores=() if reads is None else _unread_fields(name, [*reads]),
        may_vary=_OPTIMIZER_RATES,
        notes=_notes,
    )
    registry.require_arguments(kind, model, "config")
    return kind


def _unread_fields(name: str, reads: list[str]) -> tuple[str, ...]:
    """Returns the fields of `model` that neither pdlm nor the network reads."""
    fields = [one.name for one in all_fields(Config())]
    for field in reads:
        if field not in fields:
            hint = did_you_mean(field, fields, "Give a list of dotted names.")
            raise PluginError(f"model.kind={name} reads {field!r}, which is no field. {hint}")
    return tuple(f for f in fields if f.startswith("model.") and f not in (*_ALWAYS_READ, *reads))


def _notes(config: Config, corpus: Corpus) -> Iterator[str]:
    estimator = Estimator.named(config.loss.estimator)
    if not estimator.learns_distribution:
        yield (
            f"Warning: {estimator.name} gives no language model, so its perplexities mean "
            "little. Try nce."
        )
    if config.model.learned_normalizer and estimator.normalizes:
        yield (
            f"Note: {estimator.name} normalises by itself, so model.learned_normalizer has no "
            "effect."
        )


def _check_log_bilinear(config: Config) -> None:
    if config.window < 2 and reads_two_words(config.loss):
        raise UserError(
            f"loss.noise={config.loss.noise} depends on two words, and with window=1 this model "
            "reads one. Raise window, or set loss.noise=bigram."
        )


def _check_transformer(config: Config) -> None:
    transformer = config.transformer
    features = config.model.features
    heads = transformer.heads
    positions = max_positions(config)
    if (transformer.positions or 0) > limits.POSITIONS:
        raise UserError(
            f"transformer.positions={positions} is more than the limit of {limits.POSITIONS:,}. "
            "Lower it to the longest text that the model will read at once."
        )
    if config.init_from is not None and transformer.positions is None:
        return  # `init_from` has yet to give it its shape.
    if features % heads or heads % (transformer.key_heads or 1):
        raise UserError(
            f"transformer.heads={heads} must divide model.features={features}, and "
            f"transformer.key_heads={transformer.key_heads or heads} must divide that. Change "
            "one of them."
        )
    head_dim = transformer.head_dim(config.model)
    if transformer.rotary and head_dim % 2:
        raise UserError(
            f"transformer.rotary turns features in pairs, and each of transformer.heads={heads} "
            f"has {head_dim}. Change it, model.features or transformer.head_size."
        )
    if transformer.rotary_high_turns <= transformer.rotary_low_turns:
        raise UserError(
            f"transformer.rotary_high_turns={transformer.rotary_high_turns:g} must be above "
            f"transformer.rotary_low_turns={transformer.rotary_low_turns:g}. Raise it."
        )
    last_full = max(transformer.full_layers or [0])
    if last_full >= config.model.layers:
        raise UserError(
            f"transformer.full_layers has {last_full}, and model.layers={config.model.layers} are "
            "counted from 0. Leave it out."
        )
    window = eval_window(config)
    for name, value in {"window": config.window, "transformer.eval_window": window}.items():
        if value > positions:
            raise UserError(
                f"{name}={value} is more than the model's transformer.positions={positions}. Lower "
                "it: a longer text is read in windows."
            )
    if (transformer.eval_stride or 1) > window:
        raise UserError(
            f"transformer.eval_stride={transformer.eval_stride} would skip tokens, since the "
            f"window has {window}. Lower it."
        )


LSTM = dataclasses.replace(
    causal_kind("lstm", lambda config: AWDLSTM(config.model, config.dtype), reads_spellings=True),
    may_vary=(*_OPTIMIZER_RATES, *_DROPOUT_RATES),
)

_log_bilinear = causal_kind(
    "lbl",
    lambda config: LogBilinear(config.model, config.window, config.dtype),
    reads=[
        "model.input_dropout",
        "model.output_dropout",
        "model.activation_penalty",
        "model.learned_normalizer",
    ],
)
# It has a fixed context, so it trains on shuffled contexts and not on streams.
LOG_BILINEAR = dataclasses.replace(
    _log_bilinear,
    task=LogBilinearTask,
    ignores=(*_log_bilinear.ignores, "random_windows"),
    may_vary=LSTM.may_vary,
    learns_normalizer=True,
    also_inherits=("window",),
    check=_check_log_bilinear,
)

_transformer = causal_kind(
    "transformer",
    SlidingDecoder,  # Its window slides along a long text in evaluation. Training packs rows.
    reads=[
        "model.hidden",
        "model.layers",
        "model.input_dropout",
        "model.hidden_dropout",
        "model.output_dropout",
    ],
)
TRANSFORMER = dataclasses.replace(
    _transformer,
    task=transformer_task,
    sections=(*_transformer.sections, "transformer", "lora"),
    ignores=(*_transformer.ignores, "model.unigram_bias", "random_windows", "eval.streams"),
    is_transformer=True,
    has_output_bias=False,
    table_bound=3**0.5 * INITIAL_STDDEV,  # of a uniform distribution with that deviation
    check=_check_transformer,
    packs_records=True,
    check_corpus=check_records,
    notes=lambda config, corpus: [*_notes(config, corpus), *describe_fit(config, corpus)],
)
