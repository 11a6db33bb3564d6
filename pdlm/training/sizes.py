"""Which fields make a run large, for the message that refuses one which cannot fit."""

from pdlm.config import Config, Setting, settings
from pdlm.losses import Estimator
from pdlm.system import memory, parallel
from pdlm.training.kind import Kind

_MOST_NAMED = 3
_FLOAT_BYTES = 4


def how_to_shrink(config: Config) -> str:
    """Returns a sentence that names the sizes that are furthest above their defaults."""
    kind = Kind.of(config)
    sizes = [
        one
        for one in settings(config)
        if one.facts.is_size and one.has_effect and kind.reads(one.name)
    ]
    sizes.sort(key=_times_default, reverse=True)
    # A field that is far less out of line than the first is not the cause.
    named = [one for one in sizes if _times_default(one) >= _times_default(sizes[0]) / 10]
    values = [f"{one.name}={one.value}" for one in named[:_MOST_NAMED]]
    return f"Lower {' or '.join(values)}."


def require_room_for_batch(config: Config, positions: int | None, fix: str) -> None:
    """Refuses a batch whose embeddings or samples alone would not fit on a device.

    It needs only arithmetic, so it runs before the host builds a batch.

    Args:
        config: The run's config.
        positions: The task's number of hidden vectors in a batch, if it has a fixed one.
        fix: What `how_to_shrink` gives.
    """
    window = config.window if Kind.of(config).reads("window") else 1
    values = config.batch_size * window * config.model.features
    # Distinct samples are never more than the words.
    if Estimator.named(config.loss.estimator).samples and config.loss.replacement:
        values += (positions or config.batch_size) * config.loss.samples // config.accumulate
    needed = _FLOAT_BYTES * values // parallel.device_count()
    memory.require(needed, "A training step", fix)


def _times_default(one: Setting) -> float:
    if isinstance(one.value, tuple):
        return sum(one.value) / sum(one.default)
    return one.value / max(one.default, 1)
