"""The best Penn Treebank model that we found for one hour on 2 CPU cores.

    pdlm train --config=hour --workdir=runs/hour

58 minutes of CPU time on an AMD Zen 3, for a perplexity of 76.2 on validation and
72.8 on test. `docs/performance.md` gives the method.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    config = load_config("quick")
    model, loss, optimizer = config.model, config.loss, config.optimizer
    model.features = 448
    model.row_dropout = 0.04
    model.embedding_noise = 0.025
    model.input_dropout = 0.45
    model.output_dropout = 0.33
    model.weight_dropout = 0.125
    model.activation_penalty = 2.6
    model.temporal_penalty = 2.25
    loss.samples = 768
    loss.distortion = 0.7
    optimizer.learning_rate = 0.01
    optimizer.weight_decay = 0.12
    config.epochs = 20
    return config
