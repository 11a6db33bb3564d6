"""Times the `ptb` preset's training step beside the same model in plain PyTorch.

Each side has a process of its own, and they take turns on the same random windows of
the Penn Treebank, in float32. Only pdlm pads, and its padding counts against it. The
`pdlm` command tunes the C allocator, so PyTorch is timed both as it comes and with that
same tuning.
"""

import contextlib
import importlib.metadata
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from absl import app, flags

import pdlm
from benchmarks.machine import processor
from pdlm.allocator import keep_freed_memory

_ROUNDS = flags.DEFINE_integer("rounds", 14, "steps that each side takes", lower_bound=2)
_WARM_UP = 2

# In a worker: takes one step, and returns the seconds of it that were compilation.
_step: Callable[[Any], float]


def build_task(estimator: str) -> tuple[Any, Any, Any]:
    # Imported late: a worker must tune its allocator before any library starts a thread.
    from pdlm.data.corpus import load_corpus
    from pdlm.training.language_model import LanguageModelTask

    config = pdlm.load_config("ptb", {"loss.estimator": estimator})
    corpus = load_corpus(config.data)
    return config, corpus, LanguageModelTask(config, corpus)


def start_pdlm(estimator: str) -> None:
    keep_freed_memory()
    import jax

    from pdlm import parallel
    from pdlm.training.step import Trainer

    config, _, task = build_task(estimator)
    trainer = Trainer(config, task)
    state = parallel.replicate(trainer.initial_state())

    def step(batch: Any) -> float:
        nonlocal state
        compiling = trainer.step.compile_seconds
        state, _ = jax.block_until_ready(trainer.step(state, batch))
        return trainer.step.compile_seconds - compiling

    global _step
    _step = step


def start_pytorch(estimator: str) -> None:
    from benchmarks.torch_awd_lstm import Peer

    config, corpus, _ = build_task(estimator)
    peer = Peer(config, corpus.vocabulary.counts)

    def step(batch: Any) -> float:
        peer.step(batch.examples.words[:, : 1 + batch.examples.lengths[0]])
        return 0.0

    global _step
    _step = step


def start_tuned_pytorch(estimator: str) -> None:
    keep_freed_memory()
    start_pytorch(estimator)


def timed_step(batch: Any) -> float:
    start = time.perf_counter()
    compiling = _step(batch)
    return time.perf_counter() - start - compiling


def compare(estimator: str) -> str:
    """One row of the table."""
    config, _, task = build_task(estimator)
    batches = list(itertools.islice(task.batches(config.seed, 0, 0), _WARM_UP + _ROUNDS.value))
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        sides = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, start, (estimator,)))
            for start in (start_pdlm, start_pytorch, start_tuned_pytorch)
        ]
        rounds = [[side.submit(timed_step, batch).result() for side in sides] for batch in batches]

    tokens = sum(int(batch.examples.lengths.sum()) for batch in batches[_WARM_UP:])
    ours, *peers = zip(*rounds[_WARM_UP:], strict=True)
    cells = [estimator, f"{tokens / sum(ours):,.0f}"]
    for theirs in peers:
        low, _, high = statistics.quantiles([b / a for a, b in zip(ours, theirs, strict=True)])
        cells.append(f"{sum(theirs) / sum(ours):.2f}× ({low:.2f}-{high:.2f})")
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    print(f"{processor()}; {versions}. Ratios are of totals, with single steps' quartiles.\n")
    print("| loss | pdlm, tokens/s | against PyTorch | against PyTorch with pdlm's allocator |")
    print("|---|---|---|---|")
    for estimator in ("exact", "sampled_softmax"):
        print(compare(estimator), flush=True)


if __name__ == "__main__":
    app.run(main)
