"""The AWD-LSTM of Labeau and Cohen 2019 on WikiText-2: 34 M parameters.

    pdlm train --config=wt2 --workdir=runs/wt2

The paper reports a perplexity of 65.5 on validation and 62.8 on test. These 750 epochs
need an accelerator, and we have not run them.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    config = load_config("ptb")
    config.data.source = "wikitext2"
    config.model.input_dropout = 0.65
    config.model.hidden_dropout = 0.2
    config.batch_size = 80
    config.epochs = 750
    return config
