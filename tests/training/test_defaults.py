"""With default settings a run is fair to its objective, and what would mislead is refused."""

import json
import math

import jax
import numpy as np
import pytest
import scipy.special

import pdlm
from pdlm.runs import RunFolder
from pdlm.training import corpus_for, notes, resolve_config
from pdlm.training.optimizer import build_optimizer
from pdlm.training.trainer import trainer_for
from tests import support
from tests.support import SMALL, latest, metrics, small_config, toy_text, train_flags

LINEAR = {"optimizer.schedule": "linear"}
SAMPLED = {"loss.estimator": "sampled_softmax"}


@pytest.fixture(scope="module")
def open_corpus(tmp_path_factory):
    """Its held-out lines each have a word that training lacks."""

    def with_new_words(split, seed, lines):
        old = toy_text(lines, seed).splitlines()
        return "".join(f"{line} {split}{number}\n" for number, line in enumerate(old))

    texts = {"valid": with_new_words("valid", 1, 30), "test": with_new_words("test", 2, 30)}
    train = toy_text(160, 0) + with_new_words("train", 3, 40)
    return support.write_corpus(tmp_path_factory.mktemp("open"), train=train, **texts)


@pytest.fixture(scope="module")
def open_run(open_corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("open_run")
    pdlm.train(small_config(open_corpus), workdir)
    return workdir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "preset", ["tiny", "small", "quick", "hour", "lbl", "elmo", "bert", "words"]
)
def test_adamw_has_its_floor(preset):
    """A row with a tiny gradient takes a tiny step, where plain Adam gives it a whole one."""
    optimizer = build_optimizer(pdlm.load_config(preset).optimizer, 100, by_rows=False)
    params = {"tables": {"words": np.zeros((2, 1), np.float32)}, "model": {}}
    gradients = {"tables": {"words": np.float32([[0.5], [1e-5]])}, "model": {}}
    updates, _ = optimizer.update(gradients, optimizer.init(params), params, rate=1.0)
    frequent, rare = updates["tables"]["words"][:, 0]
    assert abs(rare) < 0.01 * abs(frequent)


@pytest.mark.parametrize("preset", ["quick", "hour"])
def test_the_presets_for_a_cpu_train_kl(preset):
    assert pdlm.load_config(preset).loss.divergence == "kl"


def test_unk_is_trained_when_held_out_text_needs_it(open_run, trained):
    assert pdlm.load(open_run).config.data.word_dropout is True
    assert pdlm.load(trained).config.data.word_dropout is False
    # Training has about 20 dropped words in 1,800, so <unk> costs about log(90) nats.
    assert support.results(open_run)["valid"]["unknown"]["cross_entropy"] < math.log(200)


def test_an_untrained_unk_picks_no_checkpoint_and_no_temperature(open_corpus, tmp_path):
    config = small_config(open_corpus, {"data.word_dropout": False, "epochs": 6})
    valid = pdlm.train(config, tmp_path)["valid"]
    rows = metrics(tmp_path)
    by_known = min(rows, key=lambda row: row["valid_known_perplexity"])
    assert valid["step"] == by_known["step"]
    model = pdlm.load(tmp_path)
    near = [model.evaluate(temperature=valid["temperature"] * x) for x in (0.95, 1.05)]
    assert valid["tempered_known_perplexity"] < min(one["known_perplexity"] for one in near)


@pytest.mark.parametrize(
    ("estimator", "family"),
    support.some_pairs(["exact", "importance", "sampled_softmax", "nce"], ["alpha", "gamma"]),
)
def test_every_family_starts_from_the_unigram(corpus, family, estimator):
    fields = {"loss.divergence": family, "loss.power": 1.5, "loss.estimator": estimator}
    fields |= {"loss.distortion": 0.5, "model.output_scale": 2}
    config = resolve_config(small_config(corpus, fields))
    text = corpus_for(config)
    state = trainer_for(config, text).initial_state(0, 1.5)
    calibrated = pdlm.losses.calibrate_logits(
        2 * state.params["tables"]["bias"],
        divergence=family,
        power=1.5,
        estimator=estimator,
        log_q=state.noise.log_q,
    )
    counts = np.maximum(text.vocabulary.counts, 1)
    np.testing.assert_allclose(scipy.special.softmax(calibrated), counts / counts.sum(), rtol=1e-4)


@pytest.mark.slow
def test_gamma_ties_with_kl_at_its_scale(open_corpus, tmp_path):
    gamma = {"loss.divergence": "gamma", "loss.power": 1.5}
    found = [
        pdlm.train(small_config(open_corpus, fields), tmp_path / name)["test"]
        for name, fields in {"gamma": gamma, "kl": {"model.output_scale": 1.5}}.items()
    ]
    first, second = (one["calibrated_perplexity"] for one in found)
    assert first == pytest.approx(second, rel=0.005)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"loss.divergence": "beta"}, "beta needs its power.*loss.power=0.9"),
        ({"loss.power": 1.1}, "loss.power=1.1 needs a family"),
        ({"distill.temperature": 2}, "temperature=2.0 has no effect without distill.teacher"),
        ({"distill.weight": 0.5}, "weight=0.5 has no effect without distill.teacher"),
        ({"loss.second_power": 1}, "second_power=1.0 has no effect without loss.divergence"),
        ({"lora.alpha": 8}, "lora.alpha=8.0 has no effect without lora.rank"),
        (SAMPLED | {"loss.mask_hits": True}, "loss.mask_hits biases"),
        (LINEAR | {"optimizer.horizon": 1, "epochs": 2}, "past the end of the linear schedule"),
        ({"monitor": "last", "early_stopping": 2}, "early_stopping=2 needs a figure"),
        (
            (SAMPLED | {"loss.divergence": "alpha", "loss.power": 0.9})
            | {"loss.exact_finish": 0.1, "monitor": "raw"},
            "monitor=raw cannot pick",
        ),
    ],
)
def test_what_would_mislead_is_refused_before_a_folder_is_made(corpus, tmp_path, fields, cause):
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.train(small_config(corpus, fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["lstm", "lbl", "transformer"])
def test_no_language_model_is_said_to_ignore_the_output_scale(kind):
    config = pdlm.config.Config()
    config.model.kind = kind
    config.model.output_scale = 2.0
    assert not list(notes.ignored_fields(config))


def test_a_student_is_told_of_the_powers_that_its_family_lacks(corpus, trained):
    fields = {"distill.teacher": str(trained), "loss.estimator": "exact"}
    fields |= {"loss.divergence": "reverse_kl", "loss.power": 0.5, "loss.second_power": 2}
    config = resolve_config(small_config(corpus, fields))
    told = " ".join(notes.before_training(config, corpus_for(config)))
    assert "loss.power=0.5 is ignored" in told and "loss.second_power=2 is ignored" in told


def test_a_power_may_come_later_or_be_one_but_is_not_inherited(corpus, trained):
    config = small_config(corpus, {"loss.divergence": "beta"})
    config.loss.power = 1
    assert resolve_config(config).loss.power == 1
    with pytest.raises(pdlm.UserError, match="beta needs its power"):
        resolve_config(pdlm.load_config(trained / "config.json", {"loss.divergence": "beta"}))


def test_a_second_power_is_neither_assumed_nor_inherited(corpus, trained):
    fields = {"distill.teacher": str(trained), "loss.estimator": "exact"}
    fields |= {"loss.divergence": "alpha_beta", "loss.power": 0}
    for config in (small_config(corpus, fields), pdlm.load_config(trained / "config.json", fields)):
        with pytest.raises(pdlm.UserError, match=r"needs its second power.*loss\.second_power"):
            resolve_config(config)
        config.loss.second_power = 0
        assert resolve_config(config).loss.second_power == 0


@pytest.mark.slow
def test_a_stored_config_is_decided_afresh_for_another_text_or_family(
    trained, open_corpus, tmp_path
):
    fields = {"data.source": open_corpus, "loss.divergence": "gce", "loss.power": 0, "max_steps": 1}
    pdlm.train(pdlm.load_config(trained / "config.json", fields), tmp_path)
    config = RunFolder(tmp_path).record().config
    assert config.data.word_dropout and config.monitor == "last"


@pytest.mark.slow
def test_epochs_past_the_schedule_are_refused_and_change_nothing(corpus, tmp_path):
    pdlm.train(small_config(corpus, LINEAR | {"epochs": 1}), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(pdlm.UserError, match=r"optimizer\.horizon=1"):
        pdlm.train(small_config(corpus, LINEAR | {"epochs": 2}), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("steps", [1, 2, 4, 19, 100])
def test_a_short_run_reaches_its_rate(steps):
    config = pdlm.load_config("finetune", {"optimizer.name": "sgd"}).optimizer
    optimizer = build_optimizer(config, steps, by_rows=False)
    params = {"tables": {}, "model": {"weight": np.float32(0)}}
    state, rates = optimizer.init(params), []
    for _ in range(min(steps, 12)):
        gradients = jax.tree.map(np.ones_like, params)
        updates, state = optimizer.update(gradients, state, params, rate=1.0)
        rates.append(-float(updates["model"]["weight"]))
    assert max(rates) == pytest.approx(config.learning_rate, rel=1e-4)


def test_nce_starts_from_normalised_scores(corpus, tmp_path):
    fields = {"loss.estimator": "nce", "model.unigram_bias": None, "max_steps": 1}
    pdlm.train(small_config(corpus, fields), tmp_path)
    bias = latest(tmp_path).arrays["params"]["tables"]["bias"]
    assert np.exp(bias).sum() == pytest.approx(1, abs=0.02)


def test_a_family_without_calibration_keeps_its_last_step(corpus, tmp_path, cli):
    fields = {"loss.divergence": "gce", "loss.power": 0, "epochs": 3}
    status, _, err = cli(*train_flags(corpus, tmp_path, fields))
    rows = metrics(tmp_path)
    assert rows[-1]["valid_perplexity"] > rows[0]["valid_perplexity"]
    assert status == 0 and "learning_rate" not in err
    assert pdlm.evaluate(tmp_path)["step"] == rows[-1]["step"]


def test_the_last_checkpoint_can_be_read_when_it_is_not_the_best(corpus, tmp_path, cli):
    fields = {"loss.divergence": "gce", "loss.power": 0, "epochs": 3, "monitor": "raw"}
    best = pdlm.train(small_config(corpus, fields), tmp_path)["valid"]
    last = metrics(tmp_path)[-1]
    _, out, _ = cli("evaluate", f"--workdir={tmp_path}", "--checkpoint=last", "--json")
    assert best["step"] < json.loads(out)["step"] == last["step"]
    assert json.loads(out)["perplexity"] == pytest.approx(last["valid_perplexity"], rel=1e-4)
    status, _, err = cli("generate", f"--workdir={tmp_path}", "--checkpoint=latest")
    assert status == 1 and "best or last" in err


@pytest.mark.slow
def test_early_stopping_begins_the_exact_finish(corpus, tmp_path):
    fields = SAMPLED | {"loss.exact_finish": 0.1, "epochs": 40, "early_stopping": 1}
    config = small_config(corpus, fields | {"optimizer.learning_rate": 0.1})
    pdlm.train(config, tmp_path)
    checkpoint = latest(tmp_path)
    assert checkpoint.arrays["is_exact"] and checkpoint.progress.epoch < 36


@pytest.mark.slow
def test_a_text_that_is_never_got_wrong_fits_no_temperature(tmp_path):
    line = "a b c d e\n"
    source = support.write_corpus(tmp_path / "text", train=line * 200, valid=line * 4)
    fields = {"data.guard_splits": False, "data.word_dropout": False}
    valid = pdlm.train(small_config(source, fields), tmp_path / "run")["valid"]
    assert (valid["accuracy"], valid["temperature"]) == (1, 1)


def test_gibberish_scores_below_a_real_sentence(open_run):
    model, lines = pdlm.load(open_run), ["xq zzv kkj qqp", "w3 w9 w20 w14"]
    gibberish, real = (row["log_prob"] for row in model.score(lines))
    assert gibberish < real
    unpenalised = model.score(lines, unknown_penalty=0)[0]["log_prob"]
    assert unpenalised - gibberish == pytest.approx(4 * math.log(len(model.words)), rel=1e-5)


def test_the_known_words_stand_beside_a_perplexity(open_run, tmp_path, cli):
    (text := tmp_path / "text.txt").write_text("xq zzv w3 w4 kkj\n")
    result = pdlm.evaluate(open_run, text=text)
    (row,) = pdlm.load(open_run).score("xq zzv w3 w4 kkj", per_token=True)
    assert row["unknown"] == [True, True, False, False, True, False]
    known = [one for one in result["buckets"] if one["tokens"]]
    nats = sum(one["tokens"] * one["calibrated_cross_entropy"] for one in known) / 3
    assert result["known_perplexity"] == pytest.approx(math.exp(nats))
    _, out, _ = cli("evaluate", f"--workdir={open_run}", f"--text={text}")
    assert "50.00%" in out and f"{result['known_perplexity']:.2f}" in out


def test_the_first_figure_is_the_fair_one(trained, cli):
    _, out, _ = cli("train", f"--workdir={trained}", f"--config={trained / 'config.json'}")
    tempered = support.results(trained)["valid"]["tempered_perplexity"]
    assert out.splitlines()[2].split()[:2] == ["valid", f"{tempered:.2f}"]


def test_adapting_reports_the_text_that_it_was_not_tuned_on(run_copy):
    sizes = {split: result["tokens"] for split, result in support.results(run_copy).items()}
    assert pdlm.evaluate(run_copy, adapt="cache")["tokens"] == sizes["test"] != sizes["valid"]


@pytest.mark.slow
def test_a_run_goes_on_under_its_command_though_the_preset_has_changed(corpus, tmp_path):
    own = SMALL | {"data.source": corpus, "epochs": 1, "optimizer.horizon": 3, "dtype": "float32"}
    del own["loss.samples"]
    as_it_was = {"loss.divergence": "gamma", "loss.power": 1.5, "model.output_scale": 1}
    as_it_was |= {"optimizer.clip_norm": 1, "optimizer.moment_floor": 0}
    as_it_was |= {"optimizer.learning_rate": 0.008}
    as_it_was |= {"optimizer.warmup_share": None, "loss.samples": 512, "loss.distortion": 1}
    pdlm.train(pdlm.load_config("quick", own | as_it_was), tmp_path)
    with pytest.raises(pdlm.UserError, match="another config"):  # Today's run is not of the preset.
        pdlm.train(pdlm.load_config("quick", own), tmp_path)

    record = json.loads((tmp_path / "config.json").read_bytes())
    del (
        record["begun_with"],
        record["sources"],
        record["decided"],
        record["optimizer"]["warmup_share"],
    )
    (tmp_path / "config.json").write_text(json.dumps(record | {"format_version": 1}))
    for epochs in (2, 3):  # The first of these writes the record anew.
        pdlm.train(pdlm.load_config("quick", own | {"epochs": epochs}), tmp_path)
    assert len(metrics(tmp_path)) == 3
    assert RunFolder(tmp_path).record().config.loss.divergence == "gamma"
    with pytest.raises(pdlm.UserError, match=r"divergence=kl \(was gamma\)"):
        pdlm.train(pdlm.load_config("quick", own | {"loss.divergence": "kl"}), tmp_path)
