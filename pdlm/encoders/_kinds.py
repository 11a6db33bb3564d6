"""The kinds `elmo`, `bert` and `tagger`, with the checks of their configs."""

from collections.abc import Iterator

from pdlm.config import Config
from pdlm.data import Corpus, sources
from pdlm.encoders._network import EncoderKind
from pdlm.encoders._training import fit, train, train_tagger
from pdlm.encoders.bert.corpus import subword_corpus
from pdlm.encoders.bert.network import open_bert
from pdlm.encoders.bert.task import BertTask
from pdlm.encoders.elmo.network import open_elmo
from pdlm.encoders.elmo.task import ELMoTask
from pdlm.encoders.tagger.task import TaggerTask, pretrained_encoder
from pdlm.encoders.tagger.trained import TaggerKind
from pdlm.encoders.tagger.treebank import treebank_for
from pdlm.errors import UserError
from pdlm.losses import Estimator
from pdlm.training import input_table, spelling_of

_LANGUAGE_MODEL_FIELDS = (
    "model.second_bias",
    "model.row_dropout",
    "model.embedding_noise",
    "model.weight_dropout",
    "model.activation_penalty",
    "model.temporal_penalty",
    "random_windows",
    "eval.streams",
)


def _check_elmo(config: Config) -> None:
    if config.characters.encoder == "none":
        raise UserError(
            "model.kind=elmo reads only characters, so characters.encoder=none leaves it no "
            "input. Set it to cnn or lstm."
        )


def _check_bert(config: Config) -> None:
    if config.model.features % config.bert.heads:
        raise UserError(
            f"bert.heads={config.bert.heads} does not divide model.features="
            f"{config.model.features}. Change one of them."
        )
    if config.window < 8:
        raise UserError(f"window={config.window} is too short for model.kind=bert. Use 8 or more.")


def _bert_notes(config: Config, corpus: Corpus) -> Iterator[str]:
    if len(corpus.vocabulary) > config.bert.pieces:
        yield (
            f"Note: every character is a piece, so there are {len(corpus.vocabulary):,}, not "
            f"bert.pieces={config.bert.pieces}."
        )


def _check_tagger(config: Config) -> None:
    tagger = config.tagger
    if Estimator.named(config.loss.estimator).samples:
        raise UserError(
            f"loss.estimator={config.loss.estimator} samples a vocabulary, and a tagger has only a "
            "few tags. Use loss.estimator=exact."
        )
    if not (tagger.words or tagger.encoder or config.model.vectors or spelling_of(config)):
        raise UserError(
            "tagger.words=false leaves the tagger no input. Set characters.encoder, "
            "model.vectors or tagger.encoder."
        )
    if config.window < 2:
        raise UserError(f"window={config.window} is too short for a tagger. Use 2 or more.")
    if tagger.fine_tune and not tagger.encoder:
        raise UserError("tagger.fine_tune=true has nothing to train. Set tagger.encoder.")
    if tagger.valid and tagger.hold_out:
        raise UserError(
            f"Both tagger.valid={tagger.valid} and tagger.hold_out={tagger.hold_out} were given. "
            "Choose one."
        )


ELMO = EncoderKind(
    "elmo",
    train=train,
    fit=fit,
    task=ELMoTask,
    network=open_elmo,
    sections=("characters",),
    ignores=(*_LANGUAGE_MODEL_FIELDS, "model.hidden", "model.vectors"),
    check=_check_elmo,
)
BERT = EncoderKind(
    "bert",
    train=train,
    fit=fit,
    task=BertTask,
    corpus=subword_corpus,
    network=open_bert,
    sections=("bert",),
    ignores=(
        *_LANGUAGE_MODEL_FIELDS,
        "model.vectors",
        "model.output_dropout",
        "data.min_count",
        "data.max_vocabulary",
        "data.word_dropout",
    ),
    check=_check_bert,
    notes=_bert_notes,
)
TAGGER = TaggerKind(
    "tagger",
    train=train_tagger,
    fit=fit,
    task=TaggerTask,
    corpus=treebank_for,
    initial_values=pretrained_encoder,
    word_table=input_table,
    sections=("characters", "tagger", "corruption"),
    ignores=(*_LANGUAGE_MODEL_FIELDS, "monitor", "data.valid_share", "data.test_share"),
    inputs=("data.source", "tagger.encoder", "model.vectors"),
    check=_check_tagger,
    check_source=sources.require_treebank,
)
ENCODER_KINDS = (ELMO, BERT, TAGGER)
