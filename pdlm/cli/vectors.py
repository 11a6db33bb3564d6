"""The commands for word vectors."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

import pdlm
from pdlm.cli import vector_tables
from pdlm.cli.command import (
    CONFIG,
    JSON,
    MAX_MINUTES,
    WORKDIR,
    Command,
    Flag,
    config_from,
    numbers_from,
)
from pdlm.cli.training import WANDB, train_and_print
from pdlm.errors import UserError, os_errors
from pdlm.system import files, say, to_json

if TYPE_CHECKING:
    from pdlm.vectors import Vectors

_RUN_FILES = re.compile(r"vectors\.txt|pretrained\.bin|checkpoints|encoder|.*\.jsonl?")
_LIMIT = Flag("limit", int, None, "read only this many of the most frequent words", "N")
_READING = [_LIMIT, Flag("encoding", str, "utf-8", "the encoding of a vector file", "NAME")]
# Published vectors are in UTF-8 even where a spreadsheet has saved the word list otherwise.
_READING_WITH_LISTS = [
    _LIMIT,
    Flag("encoding", str, "utf-8", "the encoding of the word lists", "NAME"),
    Flag("vectors_encoding", str, "utf-8", "that of a vector file", "NAME"),
]
_VECTORS = [
    Flag("workdir", str, None, "a run folder, a language model's too", "FOLDER"),
    Flag("vectors", str, None, "or a word2vec, GloVe or fastText file", "FILE"),
]


def _train(flags: FlagValues) -> None:
    train_and_print(
        flags,
        config_from(flags),
        pdlm.vectors.train,
        lambda results: vector_tables.trained(results, flags.workdir),
    )


def _evaluate(flags: FlagValues) -> None:
    from pdlm.runs import STUDY_FILE
    from pdlm.vectors import Benchmarks

    path = _path(flags)
    numbers = numbers_from(flags, "buckets", int)
    buckets = numbers if "," in flags.buckets else numbers[0]
    benchmarks = Benchmarks(
        flags.similarity or (), flags.analogies or (), buckets, flags.encoding, flags.decimal_mark
    )
    if Path(path, STUDY_FILE).expanduser().exists():
        from pdlm.study.sweep import score_sweep

        groups = score_sweep(path, benchmarks, flags.limit)
        print(to_json(groups) if flags.json else vector_tables.sweep(groups))
    else:
        results = benchmarks.score(_load(flags, path, "vectors_encoding"))
        print(to_json(results) if flags.json else vector_tables.evaluation(results))


def _nearest(flags: FlagValues) -> None:
    vectors = _load(flags, _path(flags))
    found = [(query, vectors.nearest(query, top=flags.top)) for query in flags.query]
    rows = [
        {"query": query, "nearest": [{"word": word, "cosine": cosine} for word, cosine in near]}
        for query, near in found
    ]
    print(to_json(rows) if flags.json else vector_tables.nearest(rows))


def _plot(flags: FlagValues) -> None:
    source = _path(flags)
    _refuse_to_replace(files.local_path(flags.output, "--output"), [source])
    pdlm.vectors.plot(_load(flags, source), flags.words, flags.output)
    _print_name(flags.output)


def _export(flags: FlagValues) -> None:
    source = _path(flags)
    _refuse_to_replace(files.local_path(flags.output, "--output"), [source])
    _load(flags, source).save(flags.output, header=flags.header)
    _print_name(flags.output)


def _align(flags: FlagValues) -> None:
    outputs = _alignment_files(flags) if flags.output else None
    alignment = pdlm.vectors.align(
        _load(flags, flags.source, "vectors_encoding"),
        _load(flags, flags.target, "vectors_encoding"),
        flags.dictionary,
        test=flags.test,
        refine=flags.refine,
        encoding=flags.encoding,
    )
    print(to_json(alignment.result) if flags.json else vector_tables.alignment(alignment.result))
    if outputs:
        plot, source, target = outputs
        alignment.plot(plot)  # First, since it is what marks the folder as an alignment's.
        alignment.source.save(source)
        alignment.target.save(target)
        say(f"Wrote {source}, {target} and {plot}.")


def _alignment_files(flags: FlagValues) -> tuple[Path, Path, Path]:
    """Returns where the plot and the two languages go, once it is sure that nothing is lost."""
    folder = files.local_path(flags.output, "--output")
    plot, source, target = folder / "alignment.png", folder / "source.txt", folder / "target.txt"
    inputs = [flags.source, flags.target, flags.dictionary, flags.test]
    for path in (source, target, plot):
        _refuse_to_replace(path, [given for given in inputs if given])
        if path.is_file() and not plot.exists():
            raise UserError(f"{path} is not from an alignment, and would be lost. Change --output.")
    return plot, source, target


def _path(flags: FlagValues) -> str:
    """Returns the value of `--workdir` or of `--vectors`, whichever was given."""
    if bool(flags.workdir) == bool(flags.vectors):
        raise UserError("Give either --workdir=FOLDER, a run's, or --vectors=FILE.")
    return flags.workdir or flags.vectors


def _load(flags: FlagValues, path: str, encoding_flag: str = "encoding") -> "Vectors":
    from pdlm.vectors import read_vectors

    return read_vectors(path, flags.limit, getattr(flags, encoding_flag), f"--{encoding_flag}")


def _refuse_to_replace(output: Path, inputs: list[str]) -> None:
    """Refuses an output that is an input or a part of a run, under any name or through a link."""
    with os_errors(f"write {output}", "Check the path, or change --output."):
        given = [Path(name).expanduser() for name in inputs]
        given += [path for folder in given for path in _trained_on(folder)]
        if output.is_file() and any(path.exists() and output.samefile(path) for path in given):
            raise UserError(f"{output} is one of the inputs, and would be lost. Change --output.")
        if _belongs_to_a_run(Path(os.path.realpath(output))):
            raise UserError(f"{output} is a run's own file, and would be lost. Change --output.")


def _trained_on(folder: Path) -> list[Path]:
    """Returns the user's files that a run was trained on, or none if `folder` holds no run."""
    from pdlm.data import sources  # They bring JAX.
    from pdlm.runs import RunFolder

    record = RunFolder(folder).find_record() if folder.is_dir() else None
    if record is None:
        return []
    vectors = record.config.model.vectors
    return sources.local_files(record.config.data) + ([Path(vectors)] if vectors else [])


def _belongs_to_a_run(path: Path) -> bool:
    """Returns whether a path is one that training writes. Other files in a run are the user's."""
    for folder in path.parents:
        if (folder / "vocabulary.json").exists():
            return _RUN_FILES.fullmatch(path.relative_to(folder).parts[0]) is not None
    return False


def _print_name(output: str) -> None:
    """Prints the name of a written file, unless that file is standard output itself."""
    with contextlib.suppress(OSError):
        if os.path.samestat(Path(output).expanduser().stat(), os.fstat(1)):
            return
    print(output)


ALL = [
    Command(
        "vectors train",
        "Train word vectors, or continue their run.",
        _train,
        [
            WORKDIR,
            CONFIG._replace(
                default="skipgram", doc="skipgram, cbow, ppmi_svd, FILE.py or config.json"
            ),
            JSON,
            MAX_MINUTES,
            WANDB,
        ],
    ),
    Command(
        "vectors evaluate",
        "Score vectors, or a sweep of them, on word similarity and analogies.",
        _evaluate,
        [
            *_VECTORS,
            Flag("similarity", list, None, "two words and a score a line; may repeat", "FILE"),
            Flag("analogies", list, None, "four words a line; may repeat", "FILE"),
            Flag("buckets", str, "3", "a number of buckets, or counts at their edges", "N|A,B"),
            Flag(
                "decimal_mark", str, None, "whether tiger,cat,7,35 scores 7 or 7.35", "point|comma"
            ),
            *_READING_WITH_LISTS,
            JSON,
        ],
    ),
    Command(
        "vectors nearest",
        "Print the neighbours of a word or a sum of words.",
        _nearest,
        [
            *_VECTORS,
            Flag("query", list, None, "a word, or 'king - man + woman'; may repeat", "TEXT", True),
            Flag("top", int, 10, "how many to print", "N"),
            *_READING,
            JSON,
        ],
    ),
    Command(
        "vectors plot",
        "Draw chosen words in two dimensions.",
        _plot,
        [
            *_VECTORS,
            Flag("words", str, None, "the words, with commas or spaces between", "A,B", True),
            Flag("output", str, None, "a .png, .pdf or .svg file", "FILE", True),
            *_READING,
        ],
    ),
    Command(
        "vectors export",
        "Write vectors in another format.",
        _export,
        [
            *_VECTORS,
            Flag(
                "output", str, None, "text, or .bin; may end in .gz, .bz2, .xz, .zst", "FILE", True
            ),
            Flag("header", bool, True, "--noheader leaves out the line of sizes, as GloVe does"),
            *_READING,
        ],
    ),
    Command(
        "vectors align",
        "Rotate one language's vectors onto another's.",
        _align,
        [
            Flag("source", str, None, "a run folder or a vector file", "PATH", True),
            Flag("target", str, None, "that of the other language", "PATH", True),
            Flag("dictionary", str, None, "a source word and a translation a line", "FILE", True),
            Flag("test", str, None, "a dictionary of other words, to measure precision", "FILE"),
            Flag("refine", int, 5, "rounds that add mutual neighbours to the dictionary", "N"),
            Flag("output", str, None, "for the aligned vectors and a plot", "FOLDER"),
            *_READING_WITH_LISTS,
            JSON,
        ],
    ),
]
