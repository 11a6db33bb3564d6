"""What a user should hear about a config that is allowed, but probably not what they meant."""

from collections.abc import Iterator

from pdlm import parallel
from pdlm.config import LANGUAGE_MODELS, Config
from pdlm.console import say
from pdlm.data.corpus import Corpus
from pdlm.fields import settings

_RECURRENT = (
    *("model.hidden", "model.layers", "model.row_dropout", "model.embedding_noise"),
    *("model.hidden_dropout", "model.weight_dropout", "model.temporal_penalty", "random_windows"),
)
_PREDICTING = (
    *("model.input_dropout", "model.output_dropout", "model.activation_penalty", "model.tied"),
    *("data.word_dropout", "data.valid_share", "data.test_share", "eval.", "monitor"),
)
_COUNTING = ("vectors.contexts", "vectors.weighting", "vectors.smoothing", "vectors.singular_power")
_STEPPING = ("loss.", "optimizer.", "epochs", "max_steps", "batch_size", "model.unigram_bias")
_ENCODING = ("characters.", "bert.", "tagger.")
_STATIC = (*_RECURRENT, *_PREDICTING, *_ENCODING)
_AWD = (
    *("model.row_dropout", "model.embedding_noise", "model.weight_dropout", "random_windows"),
    *("model.activation_penalty", "model.temporal_penalty", "eval.streams", "vectors."),
)
# By kind of model, the fields and sections that have no effect.
_IGNORED = {
    "lstm": ("vectors.", "bert.", "tagger."),
    "lbl": ("vectors.", *_RECURRENT, *_ENCODING),
    "skipgram": (*_STATIC, *_COUNTING),
    "cbow": (*_STATIC, *_COUNTING),
    "counts": (*_STATIC, *_STEPPING, "model.vectors", "vectors.subsample"),
    "elmo": (*_AWD, "bert.", "tagger.", "model.hidden=", "model.vectors"),
    "bert": (
        *(*_AWD, "characters.", "tagger.", "model.vectors", "model.output_dropout"),
        *("data.min_count", "data.max_vocabulary", "data.word_dropout"),
    ),
    "tagger": (*_AWD, "bert.", "monitor", "data.valid_share", "data.test_share"),
}


def tell(message: str) -> None:
    """Says it once, however many processes there are."""
    if parallel.is_primary():
        say(message)


def ignored_fields(config: Config) -> Iterator[str]:
    """A note on the fields that are set, but that this kind of model does not read."""
    kind = config.model.kind
    unread = [
        f"{one.name}={one.value}"
        for one in settings(config)
        if f"{one.name}=".startswith(_IGNORED[kind])
        and one.value != one.field.default
        and one.name != "optimizer.horizon"  # It is set at launch.
    ]
    if unread:
        yield f"Note: model.kind={kind} ignores {', '.join(unread)}."


def before_training(config: Config, corpus: Corpus) -> Iterator[str]:
    loss, optimizer = config.loss, config.optimizer
    yield from ignored_fields(config)
    if config.model.kind in LANGUAGE_MODELS:
        yield from _on_language_models(config, corpus)
    if config.model.kind == "bert" and len(corpus.vocabulary) > config.bert.pieces:
        yield (
            f"Note: every character is a piece, so there are {len(corpus.vocabulary):,}, not "
            f"bert.pieces={config.bert.pieces}."
        )
    if loss.estimator == "self_normalized":
        yield "Note: self_normalized is unbounded below. If the model worsens, raise loss.samples."
    if loss.estimator == "nce" and not config.model.unigram_bias:
        yield "Note: nce starts slowly from unnormalised scores. Try model.unigram_bias=true."
    if loss.divergence == "kl" and loss.power != 1:
        yield f"Note: kl has no power, so loss.power={loss.power:g} is ignored."
    if optimizer.schedule != "constant" and config.epochs > (optimizer.horizon or config.epochs):
        yield (
            f"Note: the schedule ends after optimizer.horizon={optimizer.horizon} epochs; later "
            "ones keep its last rate."
        )


def _on_language_models(config: Config, corpus: Corpus) -> Iterator[str]:
    estimator, vocabulary = config.loss.estimator, corpus.vocabulary
    if estimator == "negative_sampling":
        yield (
            "Warning: negative_sampling gives no language model, so its perplexities mean "
            "little. Try nce."
        )
    if config.model.learned_normalizer and estimator not in ("nce", "negative_sampling"):
        yield f"Note: {estimator} normalises by itself, so model.learned_normalizer has no effect."
    trains_unk = vocabulary.counts[vocabulary.unk] or config.data.word_dropout
    if corpus.unknown["valid"] and not trains_unk:
        yield (
            "Note: training never sees <unk>, so unknown words will score badly. Try "
            "data.word_dropout=true."
        )
