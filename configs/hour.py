"""The best Penn Treebank model that we found for one hour on 2 CPU cores.

    pdlm train --config=hour --workdir=runs/hour

It has not been tuned yet.
"""

from pdlm.config import Config
from pdlm.presets import load_config


def get_config() -> Config:
    config = load_config("quick")
    model, loss = config.model, config.loss
    model.features = 448
    model.row_dropout, model.input_dropout = 0.08, 0.3
    model.output_dropout, model.weight_dropout = 0.35, 0.25
    model.temporal_penalty = 1.0
    loss.samples, loss.distortion = 768, 0.7
    config.optimizer.learning_rate = 0.006
    config.epochs = 22
    return config
