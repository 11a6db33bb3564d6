"""The recipe of the program of Labeau and Cohen 2019, on the Penn Treebank.

    pdlm train --config=paper_ptb --workdir=runs/paper_ptb

It is `ptb` with the two trained biases that each of PyTorch's LSTM layers has. The paper reports a
perplexity of 60.7 on validation and 58.6 on test. These 500 epochs need an accelerator, and we have
not run them. `make replicate` trains the paper's Table 5 with this preset.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    config = load_config("ptb")
    config.model.second_bias = True
    return config
