"""A small model that trains in seconds on a small corpus, for tests and first tries.

    pdlm train --config=tiny --config.data.source=FILE --workdir=runs/tiny

Only the model is small: it reads the whole corpus, and keeps every word. It is not tuned.
"""

from pdlm.config import Config, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            features=32,
            hidden=32,
            layers=1,
            unigram_bias=True,
            input_dropout=0.1,
            output_dropout=0.1,
            weight_dropout=0.1,
        ),
        loss=LossConfig(samples=32),
        optimizer=OptimizerConfig(name="adamw", learning_rate=0.01, clip_norm=1.0),
        epochs=2,
        batch_size=16,
        window=20,
    )
