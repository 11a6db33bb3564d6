"""The log-bilinear model of Mnih and Teh 2012: 100 features, two words of context, NCE.

    pdlm train --config=lbl --workdir=runs/lbl

`docs/results.md` gives its perplexities.
"""

from pdlm.config import Config, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(kind="lbl", features=100, tied=False, unigram_bias=True),
        loss=LossConfig(estimator="nce", samples=25, per_token=True),
        optimizer=OptimizerConfig(
            name="adamw", learning_rate=0.006, schedule="linear", weight_decay=0.1
        ),
        epochs=3,
        batch_size=2000,
        window=2,
    )
