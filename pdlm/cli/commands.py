"""The commands. Each reads its flags, calls the library and prints."""

from absl.flags import FlagValues

import pdlm
from pdlm.cli import studies, tables, vectors
from pdlm.cli.command import CONFIG, JSON, WORKDIR, Command, Flag, config_from
from pdlm.console import reserve_stdout, say
from pdlm.files import to_json

RAW = Flag("raw", bool, False, "use the raw distribution, not the calibrated one")
ENCODING = Flag("encoding", str, None, "the text's encoding, if not the run's", "NAME")


def _prepare(flags: FlagValues) -> None:
    corpus = pdlm.prepare(config_from(flags))
    print(to_json(corpus) if flags.json else tables.corpus(corpus))


def _train(flags: FlagValues) -> None:
    from pdlm import parallel

    config = config_from(flags)
    cluster = (flags.coordinator, flags.processes, flags.process_id)
    if flags.distributed or cluster != (None, None, None):
        reserve_stdout()
        parallel.join(*cluster)
    results = pdlm.train(config, flags.workdir)
    if parallel.is_primary():
        print(to_json(results) if flags.json else tables.results(results))


def _evaluate(flags: FlagValues) -> None:
    from pdlm import parallel

    model = pdlm.load(flags.workdir)
    say(parallel.describe())
    result = model.evaluate(
        split=flags.split,
        text=flags.text,
        temperature=flags.temperature,
        buckets=flags.buckets,
        encoding=flags.encoding,
    )
    name = "text" if flags.text is not None else flags.split or "valid"
    print(to_json(result) if flags.json else tables.results({name: result}))


def _score(flags: FlagValues) -> None:
    model = pdlm.load(flags.workdir)
    for row in model.score_file(
        flags.text, per_token=flags.per_token, calibrated=not flags.raw, encoding=flags.encoding
    ):
        print(to_json(row) if flags.json else tables.score(row))


def _generate(flags: FlagValues) -> None:
    words = pdlm.load(flags.workdir).generate(
        flags.prompt,
        tokens=flags.tokens,
        temperature=flags.temperature,
        top_k=flags.top_k,
        top_p=flags.top_p,
        seed=flags.seed,
        calibrated=not flags.raw,
    )
    print(tables.generated(flags.prompt, words))


_ALL = [
    Command(
        "prepare",
        "Fetch and encode a corpus, for machines without a network.",
        _prepare,
        [CONFIG, JSON],
    ),
    Command(
        "train",
        "Train a language model, or continue its run.",
        _train,
        [
            WORKDIR,
            CONFIG,
            JSON,
            Flag("distributed", bool, False, "join the other hosts of a Slurm job or TPU pod"),
            Flag(
                "coordinator",
                str,
                None,
                "join other hosts by hand: the address of process 0",
                "HOST:PORT",
            ),
            Flag("processes", int, None, "with --coordinator, the number of processes", "N"),
            Flag("process_id", int, None, "with --coordinator, this one's number from 0", "N"),
        ],
    ),
    Command(
        "evaluate",
        "Print a run's perplexities, overall and by word frequency.",
        _evaluate,
        [
            WORKDIR,
            Flag("split", str, None, "valid (the default) or test", "NAME"),
            Flag("text", str, None, "a file to read in place of a split", "FILE"),
            Flag("temperature", float, 1.0, "divides the scores", "T"),
            Flag("buckets", str, None, "a number of buckets, or counts at their edges", "N|A,B"),
            ENCODING,
            JSON,
        ],
    ),
    Command(
        "score",
        "Print each line's log-probability and number of tokens.",
        _score,
        [
            WORKDIR,
            Flag("text", str, "-", "a file, or - for standard input", "FILE"),
            Flag("per_token", bool, False, "add each token's log-probability"),
            RAW,
            ENCODING,
            JSON,
        ],
    ),
    Command(
        "generate",
        "Draw text from a run's model.",
        _generate,
        [
            WORKDIR,
            Flag("prompt", str, "", "the words to continue", "TEXT"),
            Flag("tokens", int, 50, "how many to draw", "N"),
            Flag("temperature", float, 1.0, "divides the scores; 0 takes the likeliest word", "T"),
            Flag("top_k", int, None, "draw from the K likeliest words", "K"),
            Flag("top_p", float, 1.0, "draw from the likeliest words that add up to P", "P"),
            Flag("seed", int, 0, "the same seed gives the same text", "N"),
            RAW,
        ],
    ),
]
COMMANDS = {command.name: command for command in [*_ALL, *studies.ALL, *vectors.ALL]}
