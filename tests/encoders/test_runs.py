"""Encoders and taggers on the shared loop."""

import copy
import itertools

import chex
import numpy as np
import pytest
from flax import traverse_util

import pdlm
from pdlm.errors import UserError
from tests.encoders import toys
from tests.support import (
    assert_same,
    finish,
    latest,
    metrics,
    results,
    small_config,
    start,
    tolerance,
    toy_text,
    write_corpus,
)

PRESETS = ["elmo", "bert", "characters"]


@pytest.mark.device
@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_resumes_exactly(finished, tmp_path, preset):
    config, train, unbroken = finished(preset)
    paused = copy.deepcopy(config)
    paused.max_steps = 5
    train(paused, tmp_path)
    train(config, tmp_path)
    assert_same(latest(tmp_path).arrays, latest(unbroken).arrays)
    assert_same(results(tmp_path), results(unbroken))


# The names are part of the checkpoint format.
STORED = {
    "elmo": "model/{backward_0,backward_1,forward_0,forward_1}/{bias,kernel,recurrent} "
    "model/characters/{bias,characters,kernel} model/characters/highway_0/{bias,kernel} "
    "model/projection/{bias,kernel} tables/{bias,outputs}",
    "bert": "model/heads/{follows,masked,pool}/{bias,kernel} model/heads/masked_norm/{bias,scale} "
    "model/transformer/{positions,segments} model/transformer/input_norm/{bias,scale} "
    "model/transformer/layer_0/{attended,key,output,query,value,widen}/{bias,kernel} "
    "model/transformer/layer_0/{attended_norm,output_norm}/{bias,scale} tables/{bias,words}",
    "characters": "model/tagger/{backward_0,forward_0}/{bias,kernel,recurrent} "
    "model/tagger/characters/{affixes,bias,characters,kernel} "
    "model/tagger/characters/highway_0/{bias,kernel} tables/{bias,tags,words}",
}


@pytest.mark.parametrize("preset", PRESETS)
def test_parameters_keep_the_names_that_stored_runs_have(finished, preset):
    expected = {
        path
        for pattern in STORED[preset].split()
        for path in itertools.product(*(p.strip("{}").split(",") for p in pattern.split("/")))
    }
    assert set(traverse_util.flatten_dict(latest(finished(preset)[2]).kept_params)) == expected


@pytest.mark.slow
def test_two_devices_give_the_bert_of_one(finished, corpus, tmp_path):
    fields = {"optimizer.name": "sgd", "max_steps": 4, "loss.estimator": "nce"} | toys.GAMMA
    process = start(toys.flags("bert", corpus, tmp_path / "two", fields), devices=2)
    pdlm.encoders.train(toys.config("bert", corpus, fields), tmp_path / "one")
    finish(process)
    one, two = (latest(tmp_path / name).arrays for name in ("one", "two"))
    chex.assert_trees_all_close(one, two, atol=tolerance(2e-5))


@pytest.mark.device
def test_elmo_predicts_each_word_from_both_sides_and_beats_the_unigram(finished, corpus):
    valid = results(finished("elmo")[2])["valid"]
    text = (corpus / "valid.txt").read_text(encoding="utf-8")
    assert valid["tokens"] == 2 * (len(text.split()) + text.count("\n"))
    # The toy language has over a nat of entropy, so less would mean that a word saw itself.
    assert 1 < valid["calibrated_cross_entropy"] < valid["unigram_cross_entropy"] - 0.3


@pytest.mark.device
def test_bert_learns_and_reports_its_next_sentence_accuracy(finished):
    workdir = finished("bert")[2]
    first, second = metrics(workdir)
    assert second["train_loss"] < first["train_loss"]
    assert 0 < results(workdir)["valid"]["next_sentence_accuracy"] < 1


@pytest.mark.slow
def test_a_language_model_reads_the_spelling_of_an_unknown_word(tmp_path):
    source = write_corpus(tmp_path / "text", train=toy_text(100, 0) + "w1x once\n")
    fields = toys.LETTERS | {"characters.encoder": "lstm", "characters.hidden": 4, "epochs": 1}
    pdlm.train(small_config(source, fields | {"data.min_count": 2}), tmp_path / "run")
    model = pdlm.load(tmp_path / "run")
    one, other, again = (row["log_prob"] for row in model.score(["w111 w2", "aaa w2", "w111 w2"]))
    assert one != other and one == pytest.approx(again) and np.isfinite([one, other]).all()
    assert len(model.generate("w111", tokens=4)) == 4


@pytest.mark.slow
def test_a_sweep_of_taggers_tunes_the_rate_and_averages_seeds(finished, treebank, cli, tmp_path):
    _, _, *options = toys.flags("characters", treebank, tmp_path)
    status, out, err = cli("sweep", *options, "--grid=seed=0,1", "--rates=0.02")
    assert status == 0, err
    accuracies = [100 * results(run)["test"]["accuracy"] for run in (tmp_path / "runs").iterdir()]
    assert f"{np.mean(accuracies):.2f} ± {np.std(accuracies, ddof=1):.2f}" in out
    assert cli("report", f"--workdir={tmp_path}")[0] == 0
    assert "test_accuracy" in (tmp_path / "report" / "runs.csv").read_text()


def test_each_command_refuses_the_runs_of_another(finished, corpus, treebank, tmp_path):
    with pytest.raises(UserError, match=r"not a language model.* with `pdlm encoder encode`"):
        pdlm.load(finished("bert")[2])
    with pytest.raises(UserError, match=r"holds an encoder .* not a tagger"):
        pdlm.encoders.load_tagger(finished("bert")[2])
    with pytest.raises(UserError, match=r"holds an encoder .* not a tagger"):
        pdlm.encoders.train_tagger(toys.config("characters", treebank), finished("bert")[2])
    with pytest.raises(UserError, match="Use `pdlm encoder train`"):
        pdlm.train(toys.config("elmo", corpus), tmp_path)


@pytest.mark.parametrize("name", ["elmo", "bert"])
def test_only_the_taggers_command_reads_an_encoders_name_as_a_tagger_on_it(
    tmp_path, cli, monkeypatch, name
):
    with pytest.raises(UserError, match=f"tagger_{name}"):
        pdlm.encoders.train_tagger(name, tmp_path)
    given = []
    monkeypatch.setattr(
        pdlm.encoders, "train_tagger", lambda config, *_, **__: given.append(config)
    )
    assert cli("tagger", "train", f"--workdir={tmp_path}", f"--config={name}")[0] == 0
    assert given == [pdlm.load_config(f"tagger_{name}")]
