"""The configured optimiser. The names of its parts are part of the checkpoint format."""

import jax
import optax
from jax import Array

from pdlm import optim
from pdlm.config import OptimizerConfig
from pdlm.models import Params

_FINAL_RATE = 0.01  # of the peak


def build_optimizer(
    config: OptimizerConfig,
    horizon_steps: int,
    by_rows: bool,
    own_rates: dict[str, float] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns a chain that clips, preconditions, decays and steps.

    Its `update` takes `rate`, which scales that one step. `own_rates` are the peak learning rates
    of parts of the model that have their own.
    """

    def decayed(params: Params) -> Params:
        # The SGD recipe decays everything; AdamW's much stronger decay would harm biases.
        mask = jax.tree.map(lambda x: config.name != "adamw" or x.ndim > 1, params)
        return mask | {"tables": dict.fromkeys(params["tables"], False)} if by_rows else mask

    parts: dict[str, optax.GradientTransformation] = {}
    if config.clip_norm is not None:
        parts["clip"] = optax.clip_by_global_norm(config.clip_norm)
    if config.name == "adamw" and config.moment_floor:
        parts["adam"] = optim.scale_by_floored_adam(
            config.moment_floor, mask={"tables": True, "model": False}
        )
    elif config.name == "adamw":
        parts["adam"] = optax.scale_by_adam()
    if isinstance(config.weight_decay, Array) or config.weight_decay:  # A population traces it.
        parts["decay"] = optax.add_decayed_weights(config.weight_decay, decayed)
    parts["rate"] = _scale_by_rate(
        {name: rate / config.learning_rate for name, rate in (own_rates or {}).items()}
    )
    schedule = _schedule(config, horizon_steps)
    if config.name == "asgd":
        parts["asgd"] = optim.nt_asgd(
            schedule, patience=config.patience, restarts=int(config.restart_average)
        )
    else:
        parts["schedule"] = optax.scale_by_learning_rate(schedule)
    return optax.named_chain(*parts.items())


def _scale_by_rate(factors: dict[str, float]) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: optax.Updates, state: optax.OptState, params: object = None, **extra: Array
    ) -> tuple[optax.Updates, optax.OptState]:
        scaled: Params = optax.tree.scale(extra["rate"], updates)
        for name, factor in factors.items():
            scaled["model"][name] = optax.tree.scale(factor, scaled["model"][name])
        return scaled, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _schedule(config: OptimizerConfig, horizon_steps: int) -> optax.Schedule:
    peak = config.learning_rate
    warmup = config.warmup_steps
    if config.warmup_share is not None:
        warmup = min(warmup, int(config.warmup_share * horizon_steps))
    falling = min(max(horizon_steps - warmup, 1), 2**31 - 1)
    after_warmup = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, peak * _FINAL_RATE, falling),
        "cosine": optax.cosine_decay_schedule(peak, falling, _FINAL_RATE),
    }[config.schedule]
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rising, after_warmup], [warmup])
