"""Time and peak memory of each command on a generated corpus of independent Zipf draws."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks.machine import processor

_TOKENS = flags.DEFINE_integer("tokens", 100_000_000, "words of training text", lower_bound=10**6)
_TYPES = flags.DEFINE_integer("types", 400_000, "size of the vocabulary drawn from", lower_bound=2)
_LINE, _CHUNK, _HELD_OUT = 20, 10**6, 2_000


def write_corpus(folder: Path, tokens: int) -> None:
    rng, ranks = np.random.default_rng(0), np.arange(1, _TYPES.value + 1)
    words = np.array([f"w{rank}" for rank in ranks], object)
    folder.mkdir()
    for split, size in {"train": tokens, "valid": _HELD_OUT, "test": _HELD_OUT}.items():
        with (folder / f"{split}.txt").open("w", encoding="utf-8") as file:
            for start in range(0, size, _CHUNK):
                # Shuffled multinomial counts are independent draws, and quicker to make.
                counts = rng.multinomial(
                    min(_CHUNK, size - start) // _LINE * _LINE, 1 / ranks / np.sum(1 / ranks)
                )
                lines = words[rng.permutation(np.repeat(ranks - 1, counts))].reshape(-1, _LINE)
                file.writelines(" ".join(line) + "\n" for line in lines.tolist())


def measure(name: str, arguments: Sequence[str], tokens: int | None = None) -> None:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "pdlm", *arguments], stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    seconds = time.perf_counter() - start
    rate = f"{tokens / seconds / 1e6:.1f} M" if tokens else ""
    print(f"| {name} | {seconds:.1f} | {rate} | {usage.ru_maxrss * 1024 / 1e9:.2f} |", flush=True)


def main(argv: Sequence[str]) -> None:
    print(f"{processor()}\n\n| command | seconds | tokens/s | peak memory, GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["PDLM_CACHE_DIR"] = str(scratch / "cache")
        for tokens in (_TOKENS.value // 10, _TOKENS.value):
            corpus = scratch / str(tokens)
            write_corpus(corpus, tokens)
            config = ["--config=tiny", f"--config.data.source={corpus}"]
            measure(f"`prepare`, {tokens / 1e6:g} M words", ["prepare", *config], tokens)
        fields = {
            "max_steps": 100,
            "loss.estimator": "sampled_softmax",
            "loss.divergence": "gamma",
            "loss.power": 1.1,
        }
        config += [f"--config.{field}={value}" for field, value in fields.items()]
        for noise in ("unigram", "bigram"):
            workdir = f"--workdir={scratch / noise}"
            measure(
                f"`train`, {noise} noise",
                ["train", workdir, *config, f"--config.loss.noise={noise}"],
            )
        measure("`evaluate`, bigram noise", ["evaluate", workdir])
        measure("`score`, bigram noise", ["score", workdir, f"--text={corpus / 'test.txt'}"])


if __name__ == "__main__":
    app.run(main)
