"""A 64-unit LSTM that is cheap enough to train by the hundred, for sweeps on a CPU.

    pdlm sweep --workdir=runs/small --config=small --study=table5

`docs/results.md` gives some of its perplexities.
"""

from pdlm.config import Config, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            features=64,
            layers=1,
            unigram_bias=True,
            input_dropout=0.05,
            output_dropout=0.05,
        ),
        loss=LossConfig(estimator="sampled_softmax", samples=128),
        optimizer=OptimizerConfig(
            name="adamw",
            learning_rate=0.02,
            schedule="linear",
            warmup_steps=50,
            clip_norm=1.0,
            weight_decay=0.1,
        ),
        epochs=2,
        batch_size=32,
        window=16,
    )
