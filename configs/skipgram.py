"""Skip-gram of Mikolov et al. 2013: a word predicts each of its neighbours.

    pdlm vectors train --config=skipgram --config.data.lowercase --workdir=runs/skipgram

Sizes, noise and epochs are gensim's defaults. The rate is large because the loss is a mean over
a batch of 1,024 words. `docs/results.md` gives the scores.
"""

from pdlm.config import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(source="wikitext2", min_count=5),
        model=ModelConfig(kind="skipgram", features=100),
        loss=LossConfig(estimator="negative_sampling", samples=5, distortion=0.75, per_token=True),
        optimizer=OptimizerConfig(name="sgd", learning_rate=300, schedule="linear", updates="rows"),
        epochs=5,
        batch_size=32,
        window=5,
    )
