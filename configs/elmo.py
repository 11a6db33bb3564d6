"""A small ELMo: a character CNN under two LSTM layers in each direction.

    pdlm encoder train --config=elmo --workdir=runs/elmo

The lecture's has `model.layers=3`. `docs/results.md` gives its time.
"""

from pdlm.config import (
    CharactersConfig,
    Config,
    DataConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
)


def get_config() -> Config:
    return Config(
        data=DataConfig(source="wikitext2", keep_blank_lines=False),
        model=ModelConfig(kind="elmo", features=160, layers=2, unigram_bias=True),
        characters=CharactersConfig(encoder="cnn", features=16, length=14),
        loss=LossConfig(estimator="sampled_softmax", samples=256),
        optimizer=OptimizerConfig(
            learning_rate=0.005, schedule="linear", warmup_steps=100, clip_norm=1.0, updates="rows"
        ),
        epochs=4,
        batch_size=32,
        window=24,
    )
