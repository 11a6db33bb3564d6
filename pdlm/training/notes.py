"""What a user is told before training: the devices, and what in the config may be a mistake."""

import contextlib
from collections.abc import Iterator

from pdlm.config import Config, Field, LossConfig, OptimizerConfig, all_fields
from pdlm.data import Corpus, named
from pdlm.losses import Estimator, Family
from pdlm.models import describe_attention
from pdlm.objective import as_read
from pdlm.system import hosts, parallel, say
from pdlm.training.kind import Kind

_told: list[set[str]] = []  # the messages so far, for each open `without_repeats`


def tell(message: str) -> None:
    """Prints a message once, however many processes there are."""
    if hosts.is_primary() and not any(message in told for told in _told):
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


def report_devices(config: Config) -> None:
    """Says which devices will train, and what keeps a run from using them fully."""
    tell(parallel.describe())
    if parallel.has_unused_gpu():
        tell(
            "Warning: this machine has an NVIDIA GPU that JAX cannot use, so the CPU trains. "
            "Install the extra cuda, or cuda12 if nvidia-smi shows CUDA 12. JAX_PLATFORMS=cuda "
            "shows the cause, and JAX_PLATFORMS=cpu hides this warning."
        )
    padded = parallel.padded_size(config.batch_size, config.accumulate)
    if padded != config.batch_size:
        parts = "devices" if config.accumulate == 1 else "parts of accumulate"
        tell(
            f"Note: the {parts} do not divide batch_size={config.batch_size}, so each batch is "
            f"padded to {padded} with sequences of weight 0. The results are the same."
        )


def ignored_fields(config: Config) -> Iterator[str]:
    """Yields a note on the fields that are set, but that this kind of model does not read."""
    kind = Kind.of(config)
    unread = [
        f"{field.name}={field.value}"
        for field in all_fields(config)
        if _is_set(field) and not kind.reads(field.name)
    ]
    if unread:
        yield f"Note: model.kind={kind.name} ignores {', '.join(unread)}."


def _is_set(field: Field) -> bool:
    """Returns whether a user has set a field. A launch turns on only what the model reads."""
    return field.value is True if field.facts.is_set_at_launch else field.value != field.default


def before_training(config: Config, corpus: Corpus) -> Iterator[str]:
    """Yields all notes on a run that is about to take steps."""
    optimizer = config.optimizer
    if Kind.of(config).reads("transformer.heads"):
        yield describe_attention(config.dtype, config.transformer.head_dim(config.model))
    if Kind.of(config).reads("bert.heads"):
        yield describe_attention(config.dtype, config.model.features // config.bert.heads)
    yield from ignored_fields(config)
    yield from Kind.of(config).notes(config, corpus)
    yield from _on_objective(config)
    yield from _ignored_powers(config.loss)
    wrong = config.corruption
    if wrong.share and Kind.of(config).reads("corruption.share"):
        what = "records" if named.generated(config.data.source) else "targets"
        yield f"Note: {100 * wrong.share:g}% of the training {what} are wrong ({wrong.pattern})."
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


def _ignored_powers(loss: LossConfig) -> Iterator[str]:
    """Yields a note on each power that is set, but that the family does not have."""
    family = Family.named(loss.divergence)
    if not family.has_power and loss.power != 1:
        yield f"Note: {family.name} has no power, so loss.power={loss.power:g} is ignored."
    if not family.has_second_power and loss.second_power:
        yield (
            f"Note: {family.name} has no second power, so "
            f"loss.second_power={loss.second_power:g} is ignored."
        )
