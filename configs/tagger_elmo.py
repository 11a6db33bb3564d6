"""The `characters` tagger, with a learned mix of a frozen ELMo's layers.

    pdlm encoder train --config=elmo --workdir=runs/elmo
    pdlm tagger train --config=elmo --config.data.source=TREEBANK --workdir=runs/tagger

`tagger.encoder` names another ELMo.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    return load_config("characters", {"tagger.encoder": "./runs/elmo"})
