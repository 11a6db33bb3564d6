"""The AWD-LSTM of Labeau and Cohen 2019 on the Penn Treebank: 24 M parameters.

    pdlm train --config=ptb --workdir=runs/ptb

The paper reports a perplexity of 60.7 on validation and 58.6 on test. These 500 epochs
need an accelerator (two CPU cores take about 25 minutes for each), and we have not run them.
"""

from pdlm.config import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(source="ptb"),
        model=ModelConfig(
            features=400,
            hidden=1150,
            layers=3,
            row_dropout=0.1,
            embedding_noise=0.2,  # in the authors' program, though not in the paper
            input_dropout=0.4,
            hidden_dropout=0.25,
            output_dropout=0.4,
            weight_dropout=0.5,
            activation_penalty=2.0,
            temporal_penalty=1.0,
        ),
        loss=LossConfig(divergence="kl", estimator="exact", samples=1024, noise="unigram"),
        optimizer=OptimizerConfig(
            name="asgd",
            learning_rate=30.0,
            clip_norm=0.25,
            weight_decay=1.2e-6,
            patience=5,
            restart_average=True,  # also in their program only
        ),
        monitor="raw",
        epochs=500,
        batch_size=20,
        window=70,
        random_windows=True,
        dtype="auto",
    )
