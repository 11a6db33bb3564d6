"""`tfds:NAME`, against small data sets built here."""

import sys

import numpy as np
import pytest

from pdlm.config import DataConfig
from pdlm.data.corpus import load_corpus
from pdlm.errors import UserError
from tests.support import finish, start

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="array_record installs on Linux only"
)


@pytest.fixture(scope="module", autouse=True)
def builders():
    import tensorflow_datasets as tfds  # It reads TFDS_DATA_DIR as it loads.

    class ToyText(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        SIZES = (("train", 50), ("validation", 3), ("test", 4))

        def _info(self):
            features = tfds.features.FeaturesDict(
                {"text": tfds.features.Text(), "label": tfds.features.Scalar(np.int64)}
            )
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(size) for split, size in self.SIZES}

        def _generate_examples(self, size):
            for index in range(size):
                yield index, {"text": f"un café\nnuméro {index % 5}", "label": index}

    class ToyUnsplit(ToyText):
        SIZES = (("train", 100),)


def test_a_data_set_is_built_and_read_without_tensorflow():
    corpus = load_corpus(DataConfig(source="tfds:toy_text"))
    assert corpus.summary()["tokens"] == {"train": 300, "valid": 18, "test": 24}
    assert [corpus.vocabulary.words[i] for i in corpus.splits["test"][:4]] == [
        "un",
        "café",
        "<eos>",
        "numéro",
    ]
    assert "tensorflow" not in sys.modules
    # Another process has the files, but not the builder's code.
    assert (
        corpus.checksum
        in finish(start(["prepare", "--config.data.source=tfds:toy_text", "--json"]))[0]
    )


def test_missing_splits_are_cut_from_train():
    assert load_corpus(DataConfig(source="tfds:toy_unsplit")).summary()["tokens"] == {
        "train": 540,
        "valid": 30,
        "test": 30,
    }


@pytest.mark.parametrize(
    ("source", "field", "message"),
    [
        ("tfds:toy_txet", "text", r"Did you mean toy_text\?"),
        ("tfds:toy_text", "txt", r"data.text_field='txt'. Did you mean text\?"),
        ("tfds:toy_text", "label", "holds no UTF-8 text"),
        ("tfds:", "text", "data.source=tfds:"),
    ],
)
def test_refusals(source, field, message):
    with pytest.raises(UserError, match=message):
        load_corpus(DataConfig(source=source, text_field=field))
