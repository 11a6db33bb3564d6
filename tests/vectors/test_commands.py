"""`pdlm vectors`: what it prints, what it writes, and what it refuses."""

import json
import os
import shutil

import numpy as np
import pytest

import pdlm


@pytest.fixture
def here(counted, topics, tmp_path, monkeypatch):
    shutil.copytree(counted, tmp_path / "run")
    shutil.copy(topics, tmp_path / "topics.txt")
    (tmp_path / "pairs").write_text("a0 a1 9\nb0 b1 9\na0 b1 1\nb0 c1 1\nzebra a0 5\n")
    (tmp_path / "same").write_text("".join(f"{w}{i} {w}{i}\n" for w in "abc" for i in range(9)))
    (tmp_path / "source.txt").write_text("A corpus, perhaps.")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_and_its_exported_file_give_the_same_answers(here, cli):
    assert cli("vectors", "export", "--workdir=run", "--output=out.bin.gz")[0] == 0
    for source in ("--workdir=run", "--vectors=out.bin.gz"):
        out = cli("vectors", "evaluate", source, "--similarity=pairs")[1]
        assert "all 4 of 5 0.894" in " ".join(out.split())  # 2/√5, as the scores are tied in pairs
        (found,) = json.loads(cli("vectors", "nearest", source, "--query=a0 + a1", "--json")[1])
        assert [near["word"][0] for near in found["nearest"]][:8] == ["a"] * 8


def test_a_vector_of_zeros_has_no_neighbours(random_vectors):
    with pytest.raises(pdlm.UserError, match="has no neighbours"):
        random_vectors.nearest("w1 - w1")


def test_a_language_models_table_is_vectors_too(trained):
    vectors, model = pdlm.vectors.load(trained), pdlm.load(trained)
    assert set(model.words) - set(vectors) == {"<eos>", "<unk>"}
    np.testing.assert_array_equal(vectors["café"], model.embeddings[model.words.index("café")])


def test_a_plot_takes_any_word_as_text(tmp_path):
    words = [r"$\frac$", "<b>", "語"]
    pdlm.vectors.plot(pdlm.vectors.Vectors(words, np.eye(3)), words, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert r"$\frac$" in drawn and "<b>" not in drawn


def test_a_plot_finds_a_font_for_letters_that_the_usual_one_lacks(tmp_path, capsys):
    words = ["a", "\N{MATHEMATICAL SCRIPT CAPITAL A}"]  # Matplotlib's STIX has it.
    pdlm.vectors.plot(pdlm.vectors.Vectors(words, np.eye(2)), words, tmp_path / "plot.png")
    assert "font" not in capsys.readouterr().err


def test_align_writes_both_languages_and_a_plot(here, cli):
    (here / "test").write_text("a0 a0\na9 a9\n")
    flags = ["--source=run", "--target=run/vectors.txt", "--dictionary=same", "--test=test"]
    status, out, _ = cli("vectors", "align", *flags, "--output=aligned")
    assert (
        status == 0 and "27 of 27 pairs" in out and "1 of 1 words" in out and "too: 1 more" in out
    )
    source, target = (pdlm.vectors.load(f"aligned/{name}.txt") for name in ("source", "target"))
    np.testing.assert_allclose(source.matrix, target.matrix, atol=1e-4)
    assert (here / "aligned" / "alignment.png").read_bytes().startswith(b"\x89PNG")


def test_vectors_and_word_lists_have_an_encoding_each(here, cli):
    (here / "v").write_bytes("café 1 0\nthé 1 1\neau 0 1\n".encode())
    (here / "list").write_bytes("café thé 9\ncafé eau 1\n".encode("cp1252"))
    flags = ["vectors", "evaluate", "--vectors=v", "--similarity=list", "--encoding=cp1252"]
    assert "2 of 2" in cli(*flags)[1]
    (here / "v").write_bytes((here / "v").read_bytes().decode().encode("cp1252"))
    assert "Set --vectors_encoding" in cli(*flags)[2]
    assert "2 of 2" in cli(*flags, "--vectors_encoding=cp1252")[1]


def test_the_decimal_mark_is_a_flag(here, cli):
    (here / "commas").write_text("a0,a1,1,9\nb0,b1,1,9\na0,b1,1,1\nb0,c1,1,1\n")
    flags = ["--workdir=run", "--similarity=commas", "--decimal_mark=comma"]
    assert "all 4 of 4 0.894" in " ".join(cli("vectors", "evaluate", *flags)[1].split())


def test_an_output_is_written_through_a_link(here, cli):
    (here / "link.txt").symlink_to("real.txt")
    assert cli("vectors", "export", "--workdir=run", "--output=link.txt")[0] == 0
    assert (here / "link.txt").is_symlink()
    assert (here / "real.txt").read_bytes() == (here / "run/vectors.txt").read_bytes()


def test_an_output_is_written_through_a_named_pipe(here, cli):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert cli("vectors", "export", "--workdir=run", "--output=pipe")[0] == 0
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read() == (here / "run/vectors.txt").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "link", "target"),
    [
        ("plot --vectors=v.txt --words=a1,a2 --output=out/plot.png", "plot.png", "v.txt"),
        ("plot --workdir=run --words=a1,a2 --output=out/plot.png", "plot.png", "run/config.json"),
        ("export --vectors=v.txt --output=out/copy.txt", "copy.txt", "v.txt"),
        ("align --source=run --target=run --dictionary=same --output=out", "alignment.png", "same"),
    ],
)
def test_an_output_never_replaces_an_input_through_a_link(here, cli, arguments, link, target):
    shutil.copy("run/vectors.txt", "v.txt")
    (here / "out").mkdir()
    (here / "out" / link).symlink_to(here / target)
    before = (here / target).read_bytes()
    status, _, err = cli("vectors", *arguments.split())
    assert status == 1 and "would be lost" in err
    assert (here / target).read_bytes() == before


def test_an_output_never_replaces_the_corpus_of_its_run(here, cli):
    fields = {"data.source": "topics.txt", "model.features": 2}
    pdlm.vectors.train(pdlm.load_config("ppmi_svd", fields), "own")
    before = (here / "topics.txt").read_bytes()
    status, _, err = cli("vectors", "export", "--workdir=own", "--output=topics.txt")
    assert status == 1 and "would be lost" in err
    assert (here / "topics.txt").read_bytes() == before


def test_a_sweep_of_vectors_is_scored_over_seeds(here, cli):
    flags = ["--workdir=grid", "--config=ppmi_svd", "--config.data.source=topics.txt"]
    assert cli("sweep", *flags, "--grid=window=1,2", "--grid=seed=0,1")[0] == 0
    out = cli("vectors", "evaluate", "--workdir=grid", "--similarity=pairs")[1]
    assert "counts, window=2 2 4 of 5 0.894 ± 0.000" in " ".join(out.split())
    assert "pdlm vectors evaluate" in cli("report", "--workdir=grid")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vectors neerest", "Did you mean nearest?"),
        ("vectors nearest --workdir=run --query=aa1", "Did you mean 'a1'"),
        ("vectors evaluate --workdir=run --similarity=pairs --decimal_mark=,", "point or comma"),
        ("vectors export --workdir=run --output=gs://bucket/v.txt", "Mount the bucket"),
        ("vectors train --workdir=new --config.window=10000000", "window=10000000"),
        (
            "vectors train --workdir=new --config=run/config.json --config.model.features=1000000",
            "model.features=1000000",
        ),
        ("vectors nearest --workdir=run --query=a1+a2", "put spaces around"),
        ("vectors nearest --query=a1", "Give either --workdir"),
        ("vectors nearest --vectors=missing --query=a1", "Cannot read missing"),
        ("vectors nearest --vectors=topics.txt --query=a1", "topics.txt, line 1"),
        ("vectors evaluate --workdir=run", "nothing to score"),
        ("vectors evaluate --workdir=run --analogies=pairs", "pairs, line 1: expected four words"),
        ("vectors plot --workdir=run --words=a1,a2 --output=plot.doc", "one of .png"),
        ("vectors export --workdir=run --output=run/vectors.txt", "would be lost"),
        ("vectors export --workdir=run --output=run/config.json", "would be lost"),
        ("vectors export --workdir=run --output=v.npy", "End its name in .txt"),
        ("vectors align --source=run --target=run --dictionary=same --output=.", "would be lost"),
        ("vectors align --source=run --target=run --dictionary=topics.txt", "topics.txt, line 1"),
        ("vectors train --workdir=new --config=tiny", "gives a language model"),
        ("vectors train --workdir=run --config=run/config.json --config.window=2", "window=2 (was"),
        ("train --workdir=new --config=cbow", "pdlm vectors train"),
        ("generate --workdir=run", "holds word vectors"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(here, counted, cli, arguments, message):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (1, "") and message in err.splitlines()[-1]
    assert (here / "run/vectors.txt").read_bytes() == (counted / "vectors.txt").read_bytes()
    assert not (here / "new").exists()
