"""The benchmarks are known by the checksums of their text."""

import importlib.util

import pytest

import pdlm
from pdlm.data import named
from pdlm.study import corpora


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("treebank"), reason="needs the extra pdlm[ptb]")
def test_a_copy_of_ptb_is_known_however_it_was_saved(tmp_path):
    def benchmark():
        config = pdlm.load_config("ptb", {"data.source": tmp_path})
        return corpora.BENCHMARKS.get(pdlm.prepare(config)["checksum"])

    for split, path in named.fetch("ptb").items():
        (tmp_path / f"{split}.txt").write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert benchmark() == "the Penn Treebank"

    lines = (tmp_path / "valid.txt").read_bytes().splitlines(keepends=True)
    (tmp_path / "valid.txt").write_bytes(b"".join(reversed(lines)))
    assert benchmark() is None
