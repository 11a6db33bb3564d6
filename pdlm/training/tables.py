"""What a task over words starts from: its word tables, its output bias and its noise."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import LossConfig, ModelConfig
from pdlm.data import Corpus
from pdlm.models import uniform
from pdlm.noise import Noise
from pdlm.objective import build_noise


def initial_bias(model: ModelConfig, counts: np.ndarray) -> Array:
    """Returns the output bias before training, from the targets' counts."""
    counts = np.maximum(counts, 1)
    bias = np.log(counts / counts.sum()) if model.unigram_bias else np.zeros(len(counts))
    return jnp.asarray(bias / model.output_scale, jnp.float32)


def initial_tables(
    key: Array, model: ModelConfig, counts: np.ndarray, names: Sequence[str], bound: float = 0.1
) -> dict[str, Array]:
    """Returns the output bias, and the tables among "words" and "outputs" that `names` has."""
    keys = {"words": key, "outputs": jax.random.fold_in(key, 1)}
    shape = (len(counts), model.features)
    tables = {name: uniform(bound)(keys[name], shape) for name in names}
    return tables | {"bias": initial_bias(model, counts)}


def noise_for(loss: LossConfig, corpus: Corpus, counts: np.ndarray) -> Noise:
    """Returns the configured noise, over words with these expected counts."""
    text = corpus.splits["train"]
    # Only spelled words need the copy that `known` makes.
    tokens = corpus.vocabulary.known(text) if text.max() >= len(corpus.vocabulary) else text
    return build_noise(loss, counts, tokens)
