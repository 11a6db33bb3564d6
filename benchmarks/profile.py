"""Where a training step's time goes: `python -m benchmarks.profile ptb [FIELD=VALUE ...]`."""

import collections
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import sides


class Event(NamedTuple):
    """One run of one operation, in nanoseconds."""

    name: str
    start: float
    end: float


def trace(preset: str, fields: sides.Fields) -> tuple[list[Event], str, int, int]:
    """The operations of some steps, the program's text, the steps and their length."""
    sides.as_the_command()
    import jax

    from pdlm import parallel
    from pdlm.training.step import Trainer

    config, _, task = sides.build(preset, {**fields, "random_windows": False})
    trainer = Trainer(config, task)
    state = parallel.replicate(trainer.initial_state())
    dispatch = next(trainer.dispatches(state, task.batches(config.seed, 0, 0)))

    def advance(times: int) -> None:
        nonlocal state
        for _ in range(times):
            state, _ = trainer.advance(state, dispatch)
        jax.block_until_ready(state)

    advance(2)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            advance(4)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    (program,) = trainer.advance.programs.values()
    return _operations(profile), program.as_text(), 4 * dispatch.steps, config.window


def _operations(profile: Any) -> list[Event]:
    devices = [plane for plane in profile.planes if plane.name.startswith("/device:")]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return [
            Event(event.name, event.start_ns, event.end_ns)
            for plane in devices or profile.planes
            for line in plane.lines
            for event in line.events
            if (devices or "hlo_op" in dict(event.stats))
            and not re.match(r"while|call|cond", event.name)
        ]


def own_times(events: list[Event]) -> dict[str, float]:
    """Wall time by name. Operations that overlap share it, and gaps go to the name ""."""
    edges = sorted([(e.start, 1, e.name) for e in events] + [(e.end, -1, e.name) for e in events])
    times: dict[str, float] = collections.defaultdict(float)
    running: collections.Counter[str] = collections.Counter()
    last = edges[0][0]
    for moment, change, name in edges:
        active = +running
        for one in active or [""]:
            times[one] += (moment - last) / max(len(active), 1)
        running[name] += change
        last = moment
    return times


def main(preset: str = "ptb", *settings: str) -> None:
    events, program, steps, window = trace(preset, dict(s.split("=", 1) for s in settings))
    calls = collections.Counter(event.name for event in events)
    sources = dict(re.findall(r'%(\S+) = .*op_name="([^"]*)"', program))
    kinds: dict[str, float] = collections.defaultdict(float)
    times = own_times(events)
    for name, time in times.items():
        product = re.search("gemm|nvjet|cutlass|dot", name) or (
            name.startswith("ynn") and re.search("(dot_general|transpose)$", sources.get(name, ""))
        )
        if not name:
            kind = "gaps between operations"
        elif calls[name] >= steps * window:
            kind = "recurrent products" if product else "gates, and the rest of the recurrence"
        elif product:
            kind = "large products"
        elif re.search("copy|transpose|wrapped_broadcast|Mem", name):
            kind = "transposing, copying and zeroing"
        else:
            kind = "masks, loss and optimiser"
        kinds[kind] += time
    total = sum(kinds.values())
    print(f"| part of a step of {total / steps / 1e6:.2f} ms | share |\n|---|---|")
    for kind in sorted(kinds, key=kinds.__getitem__, reverse=True):
        print(f"| {kind} | {kinds[kind] / total:.0%} |")
    print("\nThe costliest operations: milliseconds and calls a step.")
    for name in sorted(filter(None, times), key=times.__getitem__, reverse=True)[:40]:
        source = sources.get(name, "")[-60:]
        print(f"{times[name] / steps / 1e6:9.3f} {calls[name] // steps:4} {name[:40]:41}{source}")


if __name__ == "__main__":
    main(*sys.argv[1:])
