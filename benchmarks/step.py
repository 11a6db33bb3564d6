"""Times the `ptb` preset's training step beside the same model in plain PyTorch.

Both train in float32 on the same random windows of the Penn Treebank, in one process,
taking turns. Only pdlm pads, and its padding counts against it.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

from absl import app, flags

from benchmarks.machine import processor
from pdlm.allocator import keep_freed_memory

_ROUNDS = flags.DEFINE_integer("rounds", 7, "turns that each side takes", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 4, "steps in a turn", lower_bound=1)
_TUNED = flags.DEFINE_boolean(
    "tuned_allocator", True, "tune malloc for both, as the pdlm command does"
)


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(estimator: str) -> str:
    """One row of the table."""
    import jax

    import pdlm
    from benchmarks.torch_awd_lstm import Peer
    from pdlm import parallel
    from pdlm.data.corpus import load_corpus
    from pdlm.training.language_model import LanguageModelTask
    from pdlm.training.step import Trainer

    config = pdlm.load_config("ptb", {"loss.estimator": estimator})
    corpus = load_corpus(config.data)
    task = LanguageModelTask(config, corpus)
    trainer, peer = Trainer(config, task), Peer(config, corpus.vocabulary.counts)
    state = parallel.replicate(trainer.initial_state())
    batches = task.batches(config.seed, 0, 0)

    def ours() -> None:
        nonlocal state
        for batch in turn:
            state, _ = trainer.step(state, batch)
        jax.block_until_ready(state)

    def theirs() -> None:
        for batch in turn:
            peer.step(batch.examples.words[:, : 1 + batch.examples.lengths[0]])

    rates = []
    for _ in range(1 + _ROUNDS.value):
        turn = list(itertools.islice(batches, _STEPS.value))
        tokens = sum(int(batch.examples.lengths.sum()) for batch in turn)
        compiling = trainer.step.compile_seconds
        our_seconds = seconds(ours) - (trainer.step.compile_seconds - compiling)
        rates.append((tokens / our_seconds, tokens / seconds(theirs)))
    del rates[0]  # The first round warms both up.
    ratios = [us / them for us, them in rates]
    us, them = map(statistics.median, zip(*rates, strict=True))
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return f"| {estimator} | {us:,.0f} | {them:,.0f} | {ratio} |"


def main(argv: Sequence[str]) -> None:
    if _TUNED.value:
        keep_freed_memory()  # before either library starts its threads
    import jax
    import torch

    jax.config.update("jax_platforms", "cpu")
    print(f"{processor()}; JAX {jax.__version__}, PyTorch {torch.__version__}\n")
    print(
        "| loss | pdlm, tokens/s | PyTorch, tokens/s | ratio: median (range) |\n|---|---|---|---|"
    )
    for estimator in ("exact", "sampled_softmax"):
        print(compare(estimator), flush=True)


if __name__ == "__main__":
    app.run(main)
