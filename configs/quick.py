"""The default: a one-layer LSTM that learns the Penn Treebank on a CPU.

    pdlm train --workdir=runs/quick

About six minutes on 2 cores, for a perplexity of 89 on validation and 85 on test.
`docs/performance.md` gives the method.
"""

from pdlm.config import Config, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            features=256,
            layers=1,
            unigram_bias=True,
            output_scale=1.5,
            input_dropout=0.15,
            output_dropout=0.2,
            weight_dropout=0.125,
        ),
        loss=LossConfig(estimator="sampled_softmax", samples=384, distortion=0.75),
        optimizer=OptimizerConfig(
            name="adamw",
            learning_rate=0.016,
            schedule="linear",
            warmup_steps=100,
            clip_norm=1.5,
            weight_decay=0.1,
        ),
        epochs=8,
        batch_size=64,
        window=24,
        dtype="auto",
    )
