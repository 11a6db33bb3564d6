"""A small GPT-2 on 8,000 sub-words that are learned from the text, trained from scratch.

    pdlm train --config=transformer --config.data.source=FOLDER --workdir=runs/transformer

With `--config.data.tokenizer=words` it reads whole words.
"""

from pdlm.config import Config, DataConfig, ModelConfig, OptimizerConfig, TransformerConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(tokenizer="bpe"),
        model=ModelConfig(kind="transformer", features=192, hidden=768, layers=4),
        transformer=TransformerConfig(heads=3),
        optimizer=OptimizerConfig(
            learning_rate=0.002,
            schedule="linear",
            warmup_steps=100,
            clip_norm=1.0,
            weight_decay=0.1,
        ),
        epochs=3,
        batch_size=8,
        window=128,
        dtype="auto",
    )
