"""The commands for encoders and taggers."""

from pathlib import Path

from absl.flags import FlagValues

import pdlm
from pdlm.cli import encoder_tables
from pdlm.cli.command import CONFIG, ENCODING, JSON, WORKDIR, Command, Flag, numbers_from
from pdlm.cli.inputs import FORMAT, TEXT_FIELD
from pdlm.cli.training import TRAINING, run_training
from pdlm.errors import UserError
from pdlm.system import say

_INPUT = [
    Flag("text", str, "-", "a file, a pattern, or - for standard input", "FILE"),
    FORMAT,
    TEXT_FIELD,
    Flag("split_punctuation", bool, False, "make each punctuation mark of plain text a word"),
    ENCODING,
]


def _train(flags: FlagValues) -> None:
    run_training(flags, pdlm.encoders.train, encoder_tables.pretraining)


def _train_tagger(flags: FlagValues) -> None:
    from pdlm.config import PRESETS

    if (preset := f"tagger_{flags.config}") in PRESETS:  # Here `elmo` means a tagger on ELMo.
        flags["config"].value = preset
    run_training(flags, pdlm.encoders.train_tagger, encoder_tables.tagging)


def _encode(flags: FlagValues) -> None:
    from pdlm.encoders import EncodedFile

    if (flags.workdir is None) == (flags.model is None):
        raise UserError("pdlm encoder encode needs --workdir=FOLDER or --model=NAME, but not both.")
    if flags.output is not None and not flags.output.endswith(".npz"):
        raise UserError(
            f"--output={flags.output} must end in .npz. For JSON Lines, redirect standard output."
        )
    encoded = EncodedFile(
        Path(flags.workdir) if flags.model is None else flags.model,
        flags.text,
        layer=_layer(flags),
        piece=flags.piece,
        format=flags.format,
        split_punctuation=flags.split_punctuation,
        encoding=flags.encoding,
        text_field=flags.text_field,
    )
    if flags.output is None:
        for line in encoded.json_lines():
            print(line)
    else:
        sentences, words = encoded.save(Path(flags.output).expanduser())
        say(f"Wrote {flags.output}. Sentences: {sentences:,}; words: {words:,}.")


def _layer(flags: FlagValues) -> int | str | list[float]:
    if "," in flags.layer:
        return numbers_from(flags, "layer")
    return int(flags.layer) if flags.layer.removeprefix("-").isdecimal() else flags.layer


def _predict(flags: FlagValues) -> None:
    tagger = pdlm.encoders.load_tagger(flags.workdir)
    for line in tagger.predict_file(
        flags.text,
        format=flags.format,
        split_punctuation=flags.split_punctuation,
        encoding=flags.encoding,
        text_field=flags.text_field,
    ):
        print(line)


ALL = [
    Command(
        "encoder train",
        "Pre-train an ELMo or a BERT, or continue its run.",
        _train,
        [
            WORKDIR,
            CONFIG._replace(default="elmo", doc="elmo, bert, FILE.py or config.json"),
            JSON,
            *TRAINING,
        ],
    ),
    Command(
        "encoder encode",
        "Print a contextual vector for each word and sentence, as JSON Lines.",
        _encode,
        [
            Flag("workdir", str, None, "an encoder's run folder", "FOLDER"),
            Flag("model", str, None, "or a published model's folder, or its hub name", "NAME"),
            *_INPUT,
            Flag("layer", str, "-1", "an index, all, or a weight for each layer", "N|all|A,B"),
            Flag("piece", str, "first", "BERT: a word's first or last piece", "NAME"),
            Flag("output", str, None, "write a NumPy archive instead", "FILE.npz"),
        ],
    ),
    Command(
        "tagger train",
        "Train a part-of-speech tagger on a treebank, or continue its run.",
        _train_tagger,
        [
            WORKDIR,
            CONFIG._replace(
                default="characters", doc="words, characters, elmo, bert, FILE.py or config.json"
            ),
            JSON,
            *TRAINING,
        ],
    ),
    Command(
        "tagger predict",
        "Tag the sentences of a file, and print CoNLL-U.",
        _predict,
        [WORKDIR, *_INPUT],
    ),
]
