"""Fine-tuning a published model, or going on from a run, with any objective.

    pdlm train --config=finetune --config.init_from=distilbert/distilgpt2 \
      --config.data.source=mine.jsonl --workdir=runs/mine

`init_from` decides the model and its tokenizer. The loss is exact. If `loss.estimator` asks for
samples, their noise takes a token's id for its rank, as suits BPE.
"""

from pdlm.config import Config, LossConfig, ModelConfig, NotGiven, OptimizerConfig


def get_config() -> Config:
    return Config(
        init_from="",  # It must be given.
        model=ModelConfig(kind="transformer"),
        loss=LossConfig(noise="log_uniform", samples=4096, replacement=False),
        optimizer=OptimizerConfig(
            learning_rate=NotGiven(1e-4),  # With `lora.rank`, it is ten times that.
            schedule="linear",
            warmup_steps=10,
            clip_norm=1.0,
            weight_decay=0.01,
        ),
        epochs=1,
        batch_size=8,
        window=256,
        fit_window=True,
        dtype="auto",
    )
