"""A tagger on nothing but a learned mix of frozen BERT layers.

    pdlm tagger train --config=bert --config.data.source=TREEBANK --workdir=runs/tagger

It needs the `hub` extra, and fetches 436 MB from the Hugging Face hub; `tagger.encoder` names
another model. `docs/results.md` gives the accuracy.
"""

from pdlm.config import Config, load_config


def get_config() -> Config:
    fields = {"tagger.encoder": "google-bert/bert-base-cased", "tagger.words": False}
    return load_config("words", fields | {"epochs": 8, "optimizer.learning_rate": 0.002})
