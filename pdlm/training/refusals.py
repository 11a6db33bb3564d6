"""The configs that would train something else than their user means.

These hold for new steps only, so a stored run that began with such a config still opens.
"""

from pdlm.config import Config, LossConfig, NotGiven
from pdlm.errors import UserError
from pdlm.losses import Estimator, Family
from pdlm.noise import NoiseKind
from pdlm.objective import finishes_exactly, lacks_calibration, needs_calibration
from pdlm.training.kind import Kind


def check_new_run(config: Config) -> None:
    """Refuses a config that no run should begin with."""
    kind = Kind.of(config)
    if kind.task is None:
        return
    _check_power(config)
    _check_hits(config.loss)
    check_within_schedule(config)
    if kind.reads("monitor"):
        _check_monitor(config)


def check_within_schedule(config: Config) -> None:
    """Refuses epochs after the schedule's end, whose rate is too low to learn anything."""
    optimizer = config.optimizer
    if optimizer.schedule != "constant" and config.epochs > (optimizer.horizon or config.epochs):
        raise UserError(
            f"epochs={config.epochs} is past the end of the {optimizer.schedule} schedule, which "
            f"spans optimizer.horizon={optimizer.horizon} epochs and ends at 1% of the rate. Train "
            f"the {config.epochs} epochs in a new --workdir. A larger optimizer.horizon there "
            "leaves room to raise epochs later."
        )


def _check_power(config: Config) -> None:
    loss = config.loss
    family = Family.named(loss.divergence)
    if family.has_power and isinstance(loss.power, NotGiven):
        example = "0.2 with loss.second_power=0.7" if family.has_second_power else "0.9"
        raise UserError(
            f"loss.divergence={family.name} needs its power. Set one, such as loss.power={example}."
        )
    given = config.origin.given
    forgot_family = "loss.power" in given and "loss.divergence" not in given
    if forgot_family and not family.has_power and loss.power != 1:
        raise UserError(
            f"loss.power={loss.power:g} needs a family, since {family.name} has no power. Set one, "
            "such as loss.divergence=beta, or drop the power."
        )


def _check_hits(loss: LossConfig) -> None:
    estimator = Estimator.named(loss.estimator)
    if loss.mask_hits and loss.replacement and estimator.counts_target and not estimator.masks_hits:
        are_shared = not (loss.per_token or NoiseKind.named(loss.noise).uses_previous)
        distinct = "loss.replacement=false or " if are_shared else ""
        raise UserError(
            f"loss.mask_hits biases {estimator.name} on frequent words when samples are drawn with "
            f"replacement. Drop it, or use {distinct}loss.estimator=importance."
        )


def _check_monitor(config: Config) -> None:
    loss = config.loss
    if config.monitor == "raw" and finishes_exactly(loss) and needs_calibration(loss):
        raise UserError(
            f"monitor=raw cannot pick a checkpoint of {loss.divergence}, whose raw perplexity "
            "jumps where loss.exact_finish begins. Set monitor=calibrated."
        )
    if config.early_stopping is None:
        return
    if config.monitor == "last" or (config.monitor is None and lacks_calibration(config)):
        raise UserError(
            f"early_stopping={config.early_stopping} needs a figure to follow, and this run keeps "
            "its last step (monitor=last). Drop early_stopping, or set monitor=calibrated."
        )
