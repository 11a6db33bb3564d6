"""Times the `ptb` step beside PyTorch. It records the speeds, and passes whatever they are."""

from functools import partial

from benchmarks import sides
from benchmarks.machine import Machine
from benchmarks.turns import Side, take_turns
from tools.accelerator import toy
from tools.accelerator.stages import Stage


def run(stage: Stage) -> None:
    # One length of window is one compilation, and is how docs/performance.md measured a GPU.
    fields: dict[str, object] = {"random_windows": False}
    steps, rounds = 20, 6
    if stage.reduced:
        fields |= toy.fields()
        steps, rounds = 2, 2

    machine = Machine.find()
    contenders: dict[str, Side] = {"pdlm": partial(sides.training, "ptb", fields, steps)}
    for dtype in machine.peer_dtypes:
        peer = partial(sides.peer_training, machine, dtype, "ptb", fields, steps)
        contenders[f"PyTorch in {dtype}"] = peer
    timed = take_turns(contenders, rounds)
    stage.note(
        tokens_per_second={name: laps.rate for name, laps in timed.items()},
        turns={name: laps.rates for name, laps in timed.items()},
    )

    ours = timed.pop("pdlm")
    faster = max(timed, key=lambda name: timed[name].rate)
    stage.note(
        ratio=ours.rate / timed[faster].rate,
        summary=f"{ours.rate:,.0f} tokens/s in {machine.dtype}: "
        f"{ours.against(timed[faster])} {faster}",
    )
