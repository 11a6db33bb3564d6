import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm.data import numbering


@given(st.lists(st.lists(st.sampled_from(["\n", "<eos>", "<unk>", *"abcdé語"]), max_size=12)))
def test_words_are_numbered_as_they_come_across_batches(chunks):
    tokens = [token.replace("\n", "<eos>") for chunk in chunks for token in chunk]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbering, "_BATCH_TOKENS", 1)
        seen = numbering.Numbering()
        ids = np.concatenate(list(seen.encode(iter(chunks))))
    assert seen.words == list(dict.fromkeys(["<eos>", "<unk>", *tokens]))
    assert [seen.words[i] for i in ids] == tokens
