"""The checks that a launch must pass before it trains.

A config must train what its user means. That is asked only of new steps, so a stored run that
began with such a config still opens. And on several hosts, all must be doing the same run.
"""

import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import jax

from pdlm.config import Config, LossConfig, NotGiven, all_fields, find
from pdlm.errors import UserError, os_errors
from pdlm.losses import Estimator, Family
from pdlm.noise import NoiseKind
from pdlm.objective import finishes_exactly, lacks_calibration, needs_calibration
from pdlm.system import hosts, time_box
from pdlm.training.kind import Kind

_SECONDS_TO_APPEAR = 5  # A network file system may show a new file late.
_TURNED_ON_BY = {
    "loss.second_power": "loss.divergence",
    "distill.temperature": "distill.teacher",
    "distill.weight": "distill.teacher",
    "lora.alpha": "lora.rank",
    "lora.targets": "lora.rank",
}


def check_new_run(config: Config) -> None:
    """Refuses a config that no run should begin with."""
    kind = Kind.of(config)
    if kind.task is None:
        return
    _check_power(config)
    _check_hits(config.loss)
    _check_anchor(config)
    _check_forgotten(config)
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


def _check_anchor(config: Config) -> None:
    # A config may lack its `init_from` until a sweep has trained that model.
    if config.loss.anchor and config.init_from is None:
        raise UserError(
            f"loss.anchor={config.loss.anchor:g} keeps a model near the one that it starts from, "
            "so it needs init_from. Set that, or drop loss.anchor."
        )


def _check_forgotten(config: Config) -> None:
    """Refuses a field that is set, if the one that turns it on was not given at all."""
    for name, switch in _TURNED_ON_BY.items():
        field = find(config, name)
        is_idle = field.value != field.default and not field.has_effect
        if is_idle and switch not in config.origin.given:
            raise UserError(
                f"{name}={field.value} has no effect without {switch}. Set that, or drop {name}."
            )


def _check_power(config: Config) -> None:
    loss = config.loss
    family = Family.named(loss.divergence)
    if family.has_power and isinstance(loss.power, NotGiven):
        example = "0.2 with loss.second_power=0.7" if family.has_second_power else "0.9"
        raise UserError(
            f"loss.divergence={family.name} needs its power. Set one, such as loss.power={example}."
        )
    if family.has_second_power and isinstance(loss.second_power, NotGiven):
        raise UserError(
            f"loss.divergence={family.name} needs its second power too. Set one, such as "
            "loss.second_power=0.7."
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
    has_no_figure = lacks_calibration(config) and config.answers.checker is None
    if config.monitor == "last" or (config.monitor is None and has_no_figure):
        raise UserError(
            f"early_stopping={config.early_stopping} needs a figure to follow, and this run keeps "
            "its last step (monitor=last). Drop early_stopping, or set monitor=calibrated."
        )


def require_same_run(config: Config, checksum: str, step: int | None = None) -> None:
    """Refuses processes that differ in a field, in their corpus, or in the step they resume from.

    All processes must call this together, and all raise if one does.
    """
    if jax.process_count() == 1:
        return
    # A free field, such as a path, may differ: it counts only through the corpus's checksum.
    fields = {one.name: one.value for one in all_fields(config) if one.facts.on_resume != "free"}
    fields["accumulate"] = config.accumulate  # It decides how a batch is padded.
    fields["sharding"] = config.sharding
    fields["having --max_minutes"] = time_box.is_limited()
    _require_same(fields, "Start every process with the same flags and config.")
    _require_same(
        {"the corpus's checksum": checksum[:12]}, "Give every host the same text in data.source."
    )
    _require_same(
        {"the step to resume from": step},
        "Check that every host can read all of the run folder, and start them again.",
    )


def require_shared_folder(folder: Path) -> None:
    """Refuses a run folder that some process does not see as process 0 does.

    All processes must call this together, while process 0 holds the folder.
    """
    if jax.process_count() == 1:
        return
    probe = folder / f".hosts.{hosts.from_all_hosts(uuid.uuid4().hex)[0]}.partial"

    def write() -> None:
        with os_errors(f"write to {folder}", "Free some space, or check its permissions."):
            probe.touch()

    hosts.on_primary(write)
    answers = hosts.from_all_hosts("yes" if _appears(probe) else "no")
    hosts.on_primary(probe.unlink)
    if "no" in answers:
        raise UserError(
            f"Process {answers.index('no')} does not see the run folder that process 0 writes. "
            f"Give every process one --workdir on a file system that all hosts share, not {folder}."
        )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return path.exists()


def _require_same(facts: Mapping[str, object], fix: str) -> None:
    first, *others = map(json.loads, hosts.from_all_hosts(json.dumps(facts)))
    for process, theirs in enumerate(others, 1):
        differences = [
            f"{name} is {first.get(name)} in process 0 and {theirs.get(name)} in process {process}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            raise UserError(f"The processes disagree: {'; '.join(differences)}. {fix}")
