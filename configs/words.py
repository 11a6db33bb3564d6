"""A part-of-speech tagger on word embeddings, with word dropout.

    pdlm tagger train --config=words --config.data.source=TREEBANK --workdir=runs/words

The other taggers add to it. `docs/results.md` gives their accuracies.
"""

from pdlm.config import Config, DataConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(word_dropout=True),
        model=ModelConfig(
            kind="tagger", features=64, hidden=100, input_dropout=0.3, output_dropout=0.3
        ),
        optimizer=OptimizerConfig(
            learning_rate=0.005, schedule="linear", warmup_steps=50, clip_norm=1.0
        ),
        epochs=15,
        batch_size=16,
        window=128,
    )
