"""Training on a teacher's distribution."""

import shutil

import jax
import numpy as np
import pytest

import pdlm
from pdlm import device
from pdlm.training import Trainer, corpus_for, resolve_config, task_for
from tests import support
from tests.language.tiny_models import POSITIONS, Peer, save_tiny, tuning

LINE = "w1 w2 w3 café w5 w6\n"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("teacher"), "gpt2", seed=1, n_embd=24)


def alpha_beta(a, b, x, y):
    return -(a**x * b**y - (x * a ** (x + y) + y * b ** (x + y)) / (x + y)).sum(-1) / (x * y)


def gamma(a, b, t):
    log_sums = [np.log(x.sum(-1)) for x in (a**t, b**t, a * b ** (t - 1))]
    return log_sums[0] / (t * (t - 1)) + log_sums[1] / t - log_sums[2] / (t - 1)


def kl(a, b):
    return (a * np.log(a / b)).sum(-1)


def jsd(a, b, share):
    mixture = share * a + (1 - share) * b
    return share * kl(a, mixture) + (1 - share) * kl(b, mixture)


DEFINITIONS = [
    ("alpha_beta", 0.2, 0.7, lambda a, b: alpha_beta(a, b, 0.2, 0.7)),
    ("kl", 1, 0, kl),
    ("jsd", 0.3, 0, lambda a, b: jsd(a, b, 0.3)),
    ("skew_kl", 0.1, 0, lambda a, b: kl(a, 0.1 * a + 0.9 * b)),
    ("skew_reverse_kl", 0.1, 0, lambda a, b: kl(b, 0.9 * a + 0.1 * b)),
    ("alpha", 0.6, 0, lambda a, b: alpha_beta(a, b, 0.6, 0.4)),
    ("alpha_beta", 0, 1, lambda a, b: (b * np.log(b / a)).sum(-1)),
    ("reverse_kl", 1, 0, lambda a, b: kl(b, a)),
    ("gce", 0.6, 0, lambda a, b: 0.6 * alpha_beta(a, b, 0.6, 0.4)),
    ("beta", 1.3, 0, lambda a, b: alpha_beta(a, b, 1, 0.3)),
    ("gamma", 1.3, 0, lambda a, b: gamma(a, b, 1.3)),
]


@pytest.mark.parametrize(
    "family, power, second, divergence",
    [
        DEFINITIONS[0],
        *(pytest.param(*one, marks=pytest.mark.slow) for one in DEFINITIONS[1:3]),
        *(pytest.param(*one, marks=pytest.mark.exhaustive) for one in DEFINITIONS[3:]),
    ],
)
def test_the_loss_is_its_definition(tiny, teacher, tmp_path, family, power, second, divergence):
    source = support.write_corpus(tmp_path / "text", train=LINE, valid=LINE, test=LINE)
    fields = {"loss.divergence": family, "loss.power": power, "loss.second_power": second}
    fields |= {"distill.teacher": teacher, "distill.temperature": 2, "distill.weight": 0.7}
    fields |= {"window": POSITIONS, "batch_size": 2, "data.guard_splits": False}
    result = pdlm.train(tuning(tiny["gpt2"], source, fields), tmp_path / "run")["valid"]

    peers = [Peer(teacher), Peer(tiny["gpt2"])]
    ids = peers[0].ids(LINE)
    tempered = [np.exp(peer.distributions([peer.bos, *ids[:-1]]) / 2) for peer in peers]
    a, b = (x / x.sum(-1, keepdims=True) for x in tempered)
    wanted = 0.7 * 4 * divergence(a, b) - 0.3 * peers[1].log_probs(ids)
    assert support.metrics(tmp_path / "run")[0]["train_loss"] == pytest.approx(wanted.mean(), 1e-4)
    assert result["calibrated_perplexity"] == pytest.approx(result["perplexity"])
    assert "teacher" not in support.latest(tmp_path / "run").arrays


@pytest.mark.slow
@pytest.mark.parametrize("spare", [(7, 0), (0, 7)], ids=str)
def test_the_tables_of_one_tokenizer_may_differ_in_their_spare_rows(tiny, teacher, tmp_path, spare):
    peers = [Peer(teacher), Peer(tiny["gpt2"])]
    tokens = len(peers[0].tokenizer)
    for name, peer, rows in zip(["teacher", "student"], peers, spare, strict=True):
        peer.model.resize_token_embeddings(tokens + rows, mean_resizing=False)
        peer.model.save_pretrained(tmp_path / name)
        peer.tokenizer.save_pretrained(tmp_path / name)
    source = support.write_corpus(tmp_path / "text", train=LINE, valid="w1\n", test="w2\n")
    fields = {"distill.teacher": tmp_path / "teacher", "window": POSITIONS, "batch_size": 2}
    fields["data.guard_splits"] = False
    pdlm.train(tuning(tmp_path / "student", source, fields), tmp_path / "run")

    inputs = [peers[0].bos, *peers[0].ids(LINE)[:-1]]
    taught, learned = (np.exp(peer.distributions(inputs))[:, :tokens] for peer in peers)
    taught /= taught.sum(-1, keepdims=True)
    wanted = (taught * np.log(taught / learned)).sum(-1).mean()
    assert support.metrics(tmp_path / "run")[0]["train_loss"] == pytest.approx(wanted, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["lstm", pytest.param("lbl", marks=pytest.mark.exhaustive), "transformer"]
)
def test_any_student_learns_from_a_calibrated_lstm(tmp_path, kind):
    source = support.write_corpus(tmp_path / "text")
    flat = {"loss.divergence": "gamma", "loss.power": 2, "loss.estimator": "exact", "epochs": 4}
    taught = pdlm.train(support.small_config(source, flat), tmp_path / "teacher")["valid"]
    fields = {"model.kind": kind, "distill.teacher": tmp_path / "teacher", "epochs": 4}
    fields |= {"loss.estimator": "exact", "loss.divergence": "kl", "corruption.share": 0.9}
    fields |= {"window": 3, "batch_size": 16} if kind == "lbl" else {}
    result = pdlm.train(support.small_config(source, fields), tmp_path / "student")["valid"]
    # The text's own targets are wrong, and the raw teacher is far flatter.
    middle = (taught["calibrated_perplexity"] * taught["perplexity"]) ** 0.5
    assert result["perplexity"] < middle
    shutil.rmtree(tmp_path / "teacher")
    assert pdlm.evaluate(tmp_path / "student")["perplexity"] == pytest.approx(result["perplexity"])


@pytest.mark.slow
def test_it_resumes_with_the_same_teacher_only_and_trains_on_two_devices(teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    source = support.write_corpus(tmp_path / "text")
    fields = {"distill.teacher": own, "data.tokenizer": own, "loss.estimator": "exact"}
    for name, stops in {"whole": [12], "resumed": [5, 12]}.items():
        for stop in stops:
            pdlm.train(support.small_config(source, fields | {"max_steps": stop}), tmp_path / name)
    support.assert_same(*(support.latest(tmp_path / x).arrays for x in ("whole", "resumed")))
    flags = support.train_flags(source, tmp_path / "two", fields | {"max_steps": 12})
    support.finish(support.start(flags, devices=2))
    support.assert_close_run(tmp_path / "two", tmp_path / "whole")

    save_tiny(own, "gpt2", seed=2, n_embd=24)
    with pytest.raises(pdlm.UserError, match=r"distill.teacher=.* have changed"):
        pdlm.train(support.small_config(source, fields | {"max_steps": 20}), tmp_path / "whole")


@pytest.mark.slow
def test_neither_models_logits_are_held_whole(tmp_path):
    wide = save_tiny(tmp_path / "wide", "gpt2", n_layer=1)
    peer = Peer(wide)
    peer.model.resize_token_embeddings(40_000, mean_resizing=False)
    peer.model.save_pretrained(wide)
    fields = {"distill.teacher": wide, "batch_size": 256}
    config = resolve_config(tuning(wide, support.write_corpus(tmp_path / "text"), fields))
    task = task_for(config, corpus_for(config))
    trainer = Trainer(config, task)
    state = trainer.initial_state(0, 1.0)
    with device.use(device.CPU):  # An accelerator would take all of these tokens in one block.
        trainer.advance.compile(state, [next(trainer.dispatches(state, task.batches(0, 0, 0)))])
    (program,) = trainer.advance.programs.values()
    one_models_logits = 4 * 256 * 16 * 40_000
    if jax.default_backend() == "cpu":
        assert program.memory_analysis().temp_size_in_bytes < one_models_logits / 2
    assert f"[{256 * 16},40000]" not in program.as_text()


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"distill.teacher": None, "loss.divergence": "alpha_beta"}, "needs a teacher"),
        ({"distill.teacher": None, "loss.divergence": "jsd", "loss.power": 0.5}, "needs a teacher"),
        ({"loss.divergence": "jsd", "loss.power": 1}, "loss.power=1 .* jsd.* above 0 and below 1"),
        ({"loss.divergence": "skew_kl"}, "skew_kl needs its power"),
        ({"loss.estimator": "nce"}, "Set loss.estimator=exact"),
        ({"loss.label_smoothing": 0.1}, "already soft"),
        ({"loss.divergence": "gce", "loss.power": 0}, "gce has no loss for soft targets at"),
        ({"init_from": None}, "another tokenizer.* Set data.tokenizer="),
        ({"init_from": "llama"}, "another tokenizer"),
        ({"init_from": None, "window": 33}, "reads at most 32"),
    ],
)
def test_mistakes_are_refused_before_training(tiny, teacher, tmp_path, fields, cause):
    fields = {"distill.teacher": teacher} | {k: tiny.get(x, x) for k, x in fields.items()}
    with pytest.raises(pdlm.UserError, match=cause):
        source = support.write_corpus(tmp_path / "text")
        pdlm.train(tuning(tiny["gpt2"], source, fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_alpha_beta_is_no_family_for_hard_labels():
    assert "alpha_beta" not in pdlm.losses.DIVERGENCES
    with pytest.raises(ValueError, match="needs soft targets"):
        pdlm.losses.exact_loss(np.zeros(3), 0, divergence="alpha_beta")
