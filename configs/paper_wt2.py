"""The recipe of the program of Labeau and Cohen 2019, on WikiText-2.

    pdlm train --config=paper_wt2 --workdir=runs/paper_wt2

It is `wt2` with the two trained biases that each of PyTorch's LSTM layers has. The paper reports a
perplexity of 65.5 on validation and 62.8 on test. These 750 epochs need an accelerator, and we have
not run them.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    config = load_config("wt2")
    config.model.second_bias = True
    return config
