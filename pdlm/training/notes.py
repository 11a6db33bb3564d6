"""What a user should hear about a config that is allowed, but probably not what they meant."""

import contextlib
from collections.abc import Iterator

from pdlm.config import Config, LossConfig, OptimizerConfig, Setting, settings
from pdlm.data import Corpus
from pdlm.losses import Estimator, Family
from pdlm.objective import as_read
from pdlm.system import parallel, say
from pdlm.training.kind import Kind

_told: list[set[str]] = []  # within `without_repeats`


def tell(message: str) -> None:
    """Prints a message once, however many processes there are."""
    if parallel.is_primary() and not any(message in told for told in _told):
        say(message)
    for told in _told:
        told.add(message)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Tells each message once in the block, since runs that start together have much in common."""
    _told.append(set())
    try:
        yield
    finally:
        _told.pop()


def ignored_fields(config: Config) -> Iterator[str]:
    """Yields a note on the fields that are set, but that this kind of model does not read."""
    kind = Kind.of(config)
    unread = [
        f"{one.name}={one.value}"
        for one in settings(config)
        if _is_set(one) and not kind.reads(one.name)
    ]
    if unread:
        yield f"Note: model.kind={kind.name} ignores {', '.join(unread)}."


def _is_set(one: Setting) -> bool:
    """Returns whether a user has set a field. A launch turns on only what the model reads."""
    return one.value is True if one.facts.is_set_at_launch else one.value != one.default


def before_training(config: Config, corpus: Corpus) -> Iterator[str]:
    """Yields all notes on a run that is about to take steps."""
    optimizer = config.optimizer
    yield from ignored_fields(config)
    yield from Kind.of(config).notes(config, corpus)
    yield from _on_objective(config)
    if (wrong := config.corruption).share and Kind.of(config).reads("corruption.share"):
        yield f"Note: {100 * wrong.share:g}% of the training targets are wrong ({wrong.pattern})."
    has_own_floor = optimizer.moment_floor not in (0, OptimizerConfig.moment_floor)
    if has_own_floor and optimizer.name != "adamw":
        yield f"Note: optimizer.name={optimizer.name} ignores optimizer.moment_floor."


def _on_objective(config: Config) -> Iterator[str]:
    loss = as_read(config)
    is_new = config.init_from is None
    estimator = Estimator.named(loss.estimator)
    if estimator.caution:
        yield f"Note: {estimator.caution}"
    # Presets set the number of samples and their distortion, so those are not mentioned. That of
    # fine-tuning says how they are drawn too.
    of_samples = ("noise", "replacement", "exact_finish") if is_new else ("exact_finish",)
    unread = [f"loss.{x}" for x in of_samples if getattr(loss, x) != getattr(LossConfig(), x)]
    if unread and not estimator.samples:
        yield (
            f"Note: loss.estimator={estimator.name} ignores {', '.join(unread)}. To sample, set "
            "loss.estimator=sampled_softmax."
        )
    family = Family.named(loss.divergence)
    if is_new and family.has_power and family.is_kl_at_one and loss.power <= 0:
        yield (
            f"Note: at loss.power={loss.power:g}, {family.name} learns only from tokens that the "
            "model already finds likely. From scratch, use a power nearer 1."
        )
    if not family.has_power and loss.power != 1:
        yield f"Note: {loss.divergence} has no power, so loss.power={loss.power:g} is ignored."
