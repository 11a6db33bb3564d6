"""Times skip-gram and CBOW against gensim, on lower-cased WikiText-2."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import launches
from benchmarks.machine import Machine
from benchmarks.steps import Row
from benchmarks.turns import Lap, Laps

_RATINGS = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt"}  # gensim ships both
# The real command, which also prints the time of its epochs and checkpoints, less compilation.
_OURS = """
import time
from pdlm.system.allocator import keep_freed_memory
keep_freed_memory()
from pdlm.cli.main import main
from pdlm.training.loop import Loop
run = Loop.run
def timed(loop):
    start = time.perf_counter()
    run(loop)
    print(time.perf_counter() - start - loop.compile_seconds)
Loop.run = timed
main()
"""
_GENSIM = """
import sys, time
from gensim.models import Word2Vec
start = time.perf_counter()
model = Word2Vec(corpus_file=sys.argv[1], sg=sys.argv[2] == "skipgram", workers=2)
print(time.perf_counter() - start, model.total_train_time)
model.wv.save_word2vec_format(sys.argv[3], binary=True)
"""


def skipgram(machine: Machine) -> Iterator[Row]:
    return _in_a_new_folder("skipgram", turns=2)


def cbow(machine: Machine) -> Iterator[Row]:
    return _in_a_new_folder("cbow", turns=4)  # A short run needs more, to even out the drift.


def _in_a_new_folder(preset: str, turns: int) -> Iterator[Row]:
    from pdlm.data.named import fetch

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "train.txt")
        text.write_bytes(fetch("wikitext2")["train"].read_bytes().decode().lower().encode())
        yield from _compare(preset, text, [f"{folder}/{turn}" for turn in range(turns)])


def _compare(preset: str, text: Path, runs: list[str]) -> Iterator[Row]:
    """Yields a preset's times against gensim's, and the scores of both programs' vectors."""
    turns = [(*_time_gensim(preset, text, run), *_time_pdlm(preset, text, run)) for run in runs]
    call, epochs, training, command = (
        Laps([Lap(1, seconds) for seconds in times]) for times in zip(*turns, strict=True)
    )
    for measure, ours, peer in [
        ("training", training, call),
        ("training, against gensim's epochs alone", training, epochs),
        ("whole command", command, call),
    ]:
        times = f"{1 / ours.rate:.1f} s against {1 / peer.rate:.1f}"
        yield f"`{preset}`, {measure}", f"{peer.against(ours)} gensim's time: {times}"
    # pdlm's turns all give the same vectors. gensim's differ, as its threads race.
    peers = zip(*(_scores(f"{run}.bin") for run in runs), strict=True)
    for name, score, theirs in zip(_RATINGS, _scores(runs[0]), peers, strict=True):
        yield f"`{preset}`, {name}", f"{score:.3f} against gensim's {statistics.mean(theirs):.3f}"


def _scores(path: str) -> list[float]:
    """Returns Spearman's correlation with each of `_RATINGS`."""
    from gensim.test.utils import datapath

    from pdlm.vectors import evaluate

    files = [datapath(name) for name in _RATINGS.values()]
    return [result["spearman"] for result in evaluate(path, similarity=files)]


def _time_gensim(preset: str, text: Path, name: str) -> list[float]:
    """Returns the seconds of gensim's call, and those of its epochs. It writes `name`.bin."""
    printed = launches.output(["-c", _GENSIM, str(text), preset, f"{name}.bin"])
    return [float(seconds) for seconds in printed.split()]


def _time_pdlm(preset: str, text: Path, workdir: str) -> tuple[float, float]:
    """Returns the seconds of a run's training, and those of its whole command."""
    flags = [f"--config={preset}", f"--config.data.source={text}", f"--workdir={workdir}"]
    start = time.perf_counter()
    printed = launches.output(
        ["-c", _OURS, "vectors", "train", *flags], launches.caching_in(f"{workdir}-cache")
    )
    return float(printed.split()[0]), time.perf_counter() - start
