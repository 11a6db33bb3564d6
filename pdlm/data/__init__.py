"""From a source of text to batches of word ids."""

from pdlm.data.batching import SpelledWindow, Stream, Window, cut_window, split_streams
from pdlm.data.corpus import Corpus, Summary, load_corpus, load_in_words
from pdlm.data.decoding import numbered_lines
from pdlm.data.documents import Document, ReadOptions, open_inputs
from pdlm.data.examples import Example, Examples, Mask
from pdlm.data.passages import Passage
from pdlm.data.sources import SPLITS
from pdlm.data.spelling import Lexicon, Speller
from pdlm.data.subword_corpus import SubwordText, load_subwords
from pdlm.data.subword_vocabulary import SubwordVocabulary
from pdlm.data.subwords import TOKENIZER_FILE, SubwordTokenizer
from pdlm.data.text import EOS, UNK, as_token
from pdlm.data.text_tokenizer import END_OF_TEXT, TextTokenizer
from pdlm.data.tokenizer import Encoding, Line, TextReader, Tokenizer, WordTokenizer
from pdlm.data.vector_text import Matrix
from pdlm.data.vocabulary import Ids, Vocabulary, WordIds
from pdlm.data.word_table import WordTable, of_words

__all__ = [
    "END_OF_TEXT",
    "EOS",
    "SPLITS",
    "TOKENIZER_FILE",
    "UNK",
    "Corpus",
    "Document",
    "Encoding",
    "Example",
    "Examples",
    "Ids",
    "Lexicon",
    "Line",
    "Mask",
    "Matrix",
    "Passage",
    "ReadOptions",
    "SpelledWindow",
    "Speller",
    "Stream",
    "SubwordText",
    "SubwordTokenizer",
    "SubwordVocabulary",
    "Summary",
    "TextReader",
    "TextTokenizer",
    "Tokenizer",
    "Vocabulary",
    "Window",
    "WordIds",
    "WordTable",
    "WordTokenizer",
    "as_token",
    "batching",
    "conllu",
    "csv_records",
    "cut_window",
    "decoding",
    "load_corpus",
    "load_in_words",
    "load_subwords",
    "numbered_lines",
    "of_words",
    "open_inputs",
    "overlap",
    "packing",
    "passages",
    "shards",
    "sources",
    "split_streams",
    "text",
    "vector_files",
    "word_lists",
]
