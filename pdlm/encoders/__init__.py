"""Contextual word vectors: pre-training ELMo and BERT, using them, and a tagger to judge them."""

from pdlm.encoders._encoder import Encoder, load
from pdlm.encoders._tagger import Tagger, load_tagger
from pdlm.encoders._training import train, train_tagger

__all__ = ["Encoder", "Tagger", "load", "load_tagger", "train", "train_tagger"]
