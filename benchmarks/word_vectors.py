"""Times skip-gram and CBOW against gensim, on lower-cased WikiText-2."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import launches
from benchmarks.machine import Machine
from benchmarks.steps import Row
from benchmarks.turns import Lap, Laps

_ROUNDS = 2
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
Word2Vec(corpus_file=sys.argv[1], sg=sys.argv[2] == "skipgram", workers=2)
print(time.perf_counter() - start)
"""


def vectors(machine: Machine) -> Iterator[Row]:
    """Yields two rows for each preset: its training, and its whole command with empty caches."""
    from pdlm.data.named import fetch

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "train.txt")
        text.write_bytes(fetch("wikitext2")["train"].read_bytes().decode().lower().encode())
        for preset in ("skipgram", "cbow"):
            training, command, peer = Laps([]), Laps([]), Laps([])
            for turn in range(_ROUNDS):
                gensim_seconds = float(launches.output(["-c", _GENSIM, str(text), preset]))
                peer.laps.append(Lap(1, gensim_seconds))
                training_seconds, seconds = _time_pdlm(preset, text, f"{folder}/{preset}-{turn}")
                training.laps.append(Lap(1, training_seconds))
                command.laps.append(Lap(1, seconds))
            for measure, laps in {"training": training, "whole command": command}.items():
                times = f"{1 / laps.rate:.1f} s against {1 / peer.rate:.1f}"
                yield f"`{preset}`, {measure}", f"{peer.against(laps)} gensim's time: {times}"


def _time_pdlm(preset: str, text: Path, workdir: str) -> tuple[float, float]:
    """Returns the seconds of a run's training, and those of its whole command."""
    flags = [f"--config={preset}", f"--config.data.source={text}", f"--workdir={workdir}"]
    start = time.perf_counter()
    printed = launches.output(
        ["-c", _OURS, "vectors", "train", *flags], launches.caching_in(f"{workdir}-cache")
    )
    return float(printed.split()[0]), time.perf_counter() - start
