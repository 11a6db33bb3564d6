"""A part-of-speech tagger on word embeddings and a character CNN.

    pdlm tagger train --config=characters --config.data.source=TREEBANK --workdir=runs/characters

For the lecture's BiLSTM, set `characters.encoder=lstm` and `characters.features=100`.
`docs/results.md` gives the accuracies of both.
"""

from pdlm.config import CharactersConfig, Config, load_config


def get_config() -> Config:
    config = load_config("words")
    config.characters = CharactersConfig(encoder="cnn", features=32, length=14)
    return config
