"""What follows from a config's `loss` section: its noise, whether it is kl, and its label."""

import jax.numpy as jnp
import numpy as np

from pdlm.config import Config, DistillConfig, LossConfig
from pdlm.data import Corpus
from pdlm.losses import KL, Estimator, Family
from pdlm.noise import Noise, NoiseKind, distinct, unigram


def build_noise(loss: LossConfig, counts: np.ndarray, tokens: np.ndarray) -> Noise:
    """Returns the configured noise, from the training text and its words' counts."""
    kind = NoiseKind.named(loss.noise)
    if kind.uses_previous and not Estimator.named(loss.estimator).samples:
        return unigram(counts, distortion=loss.distortion)  # Nothing would read the larger tables.
    return kind(counts, tokens, loss.distortion)


def noise_for(loss: LossConfig, corpus: Corpus, counts: np.ndarray) -> Noise:
    """Returns the configured noise over a corpus's words, which have these expected counts."""
    text = corpus.splits["train"]
    # Only spelled words need the copy that `known` makes.
    tokens = corpus.vocabulary.known(text) if text.max() >= len(corpus.vocabulary) else text
    return build_noise(loss, counts, tokens)


def as_drawn(loss: LossConfig, noise: Noise) -> Noise:
    """Returns a task's noise as the objective draws from it: with replacement, or without."""
    is_distinct = not loss.replacement and Estimator.named(loss.estimator).samples
    return distinct(noise, loss.samples) if is_distinct else noise


def as_read(config: Config) -> LossConfig:
    """Returns the objective that a trained model is read as. A distilled one is read as kl."""
    return config.loss if config.distill.teacher is None else LossConfig()


def counterpart_family(config: Config) -> Family:
    """Returns the family of a run's counterpart perplexity. It is kl if its own has none."""
    family = Family.named(as_read(config).divergence)
    return KL if family.is_exact_only else family


def calibrates(config: Config) -> bool:
    """Returns whether a trained model is read through its family's calibration.

    A calibration is right for a model that has settled under its objective. A short fine-tuning
    stays near the model that it began from.
    """
    if config.loss.calibrated is None:
        return config.init_from is None
    return config.loss.calibrated


def needs_calibration(loss: LossConfig) -> bool:
    """Returns whether the objective's calibration changes a model."""
    calibration = Family.named(loss.divergence).calibration
    return calibration is not None and bool(calibration(jnp.float32(loss.power)) != 1)


def lacks_calibration(config: Config) -> bool:
    """Returns whether the objective distorts the model, and only a temperature can undo that."""
    loss = as_read(config)
    distorts = Family.named(loss.divergence).calibration is not None and not is_kl(loss)
    return distorts and not (needs_calibration(loss) and calibrates(config))


def finishes_exactly(loss: LossConfig) -> bool:
    """Returns whether a sampled objective gives way to the exact one before the run ends."""
    return loss.exact_finish > 0 and Estimator.named(loss.estimator).samples


def reads_two_words(loss: LossConfig) -> bool:
    """Returns whether the objective draws from noise that depends on two words before a target."""
    return NoiseKind.named(loss.noise).uses_earlier and Estimator.named(loss.estimator).samples


def is_kl(loss: LossConfig) -> bool:
    """Returns whether the objective is kl, under that name or as a family's limit at power 1."""
    family = Family.named(loss.divergence)
    # A binary loss of a family's own, such as gamma's, has a limit of its own.
    has_own_limit = family.binary_loss is not None and Estimator.named(loss.estimator).is_binary
    is_at_one = loss.power == 1 or not family.has_power
    return family.is_kl_at_one and is_at_one and not has_own_limit


def is_scaled_kl(loss: LossConfig) -> bool:
    """Returns whether the objective is kl on the logits times its power, as gamma is."""
    family = Family.named(loss.divergence)
    power = loss.power
    is_binary = Estimator.named(loss.estimator).is_binary
    if family.is_exact_only or is_binary or not (family.has_power and power):
        return False
    log_prob = jnp.array([-0.5, -3.0])
    log_mass = jnp.array([-1.0, 0.25])
    found = family.loss(log_prob, log_mass, jnp.float32(power))
    return bool(jnp.allclose(found, log_mass / power - log_prob))


def family_label(divergence: str, power: float, separator: str = " ") -> str:
    """Returns a family with its power, if it has one: "kl" or "gamma 1.5"."""
    return f"{divergence}{separator}{power:g}" if Family.named(divergence).has_power else divergence


def objective_label(divergence: str, power: float, second_power: float) -> str:
    """Returns a family with all its powers: "kl", "gamma 1.5" or "alpha_beta 0.2 and 0.7"."""
    label = family_label(divergence, power)
    return f"{label} and {second_power:g}" if Family.named(divergence).has_second_power else label


def noise_label(loss: LossConfig) -> str:
    """Returns the noise and how it is drawn: "unigram" or "distinct unigram"."""
    return loss.noise if loss.replacement else f"distinct {loss.noise}"


def describe_objective(loss: LossConfig) -> str:
    """Returns the objective in a few words, such as "gamma 1.5, nce, 512 unigram samples"."""
    parts = [objective_label(loss.divergence, loss.power, loss.second_power), loss.estimator]
    if Estimator.named(loss.estimator).samples:
        parts.append(f"{loss.samples} {noise_label(loss)} samples")
    if loss.anchor:
        parts.append(f"anchor {loss.anchor:g}")
    if finishes_exactly(loss):
        parts.append(f"exact for the last {100 * loss.exact_finish:g}%")
    return ", ".join(parts)


def describe_teacher(distill: DistillConfig) -> str:
    """Returns what a teacher adds to `describe_objective`. It is empty without one."""
    if distill.teacher is None:
        return ""
    parts = [f", from the teacher {distill.teacher}"]
    for name in ("temperature", "weight", "on_policy"):
        value = getattr(distill, name)
        if value != getattr(DistillConfig, name):
            parts.append(f"{name} {value:g}")
    return ", ".join(parts)
