"""From a source of text to batches of word ids."""

from pdlm.data.batching import SpelledWindow, Stream, Window, cut_window, split_streams
from pdlm.data.corpus import Corpus, Summary, load_corpus
from pdlm.data.decoding import numbered_lines
from pdlm.data.documents import Document, ReadOptions, open_inputs
from pdlm.data.encoded import EncodedCorpus, read_corpus
from pdlm.data.sources import SPLITS
from pdlm.data.spelling import Lexicon, Speller
from pdlm.data.subwords import TOKENIZER_FILE, SubwordTokenizer
from pdlm.data.text import EOS, UNK, as_token
from pdlm.data.tokenizer import Encoding, Line, TextReader, Tokenizer, WordTokenizer
from pdlm.data.vector_text import Matrix
from pdlm.data.vocabulary import Ids, Vocabulary, WordIds
from pdlm.data.word_table import WordTable, of_words

__all__ = [
    "EOS",
    "SPLITS",
    "TOKENIZER_FILE",
    "UNK",
    "Corpus",
    "Document",
    "EncodedCorpus",
    "Encoding",
    "Ids",
    "Lexicon",
    "Line",
    "Matrix",
    "ReadOptions",
    "SpelledWindow",
    "Speller",
    "Stream",
    "SubwordTokenizer",
    "Summary",
    "TextReader",
    "Tokenizer",
    "Vocabulary",
    "Window",
    "WordIds",
    "WordTable",
    "WordTokenizer",
    "as_token",
    "batching",
    "conllu",
    "cut_window",
    "load_corpus",
    "numbered_lines",
    "of_words",
    "open_inputs",
    "read_corpus",
    "shards",
    "sources",
    "split_streams",
    "text",
    "vector_files",
    "word_lists",
]
