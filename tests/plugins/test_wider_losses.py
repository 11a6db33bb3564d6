"""A plug-in's loss of all the logits or of whole records in training, and the published ones."""

import runpy

import jax
import mpmath as mp
import numpy as np
import pytest

import pdlm
from pdlm import losses
from pdlm.study import timing
from pdlm.system import load_plugins
from tests import support
from tests.language.tiny_models import Peer, save_tiny, tuning, write_records
from tests.losses import definitions

EXAMPLE = support.ROOT / "examples" / "published_losses.py"


@pytest.fixture
def methods():
    return runpy.run_path(str(EXAMPLE))["METHODS"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("start"), "gpt2")


def entropy_weights(p):
    top = np.sort(p)[..., -20:]
    top /= top.sum(-1, keepdims=True)
    return -(top * np.log(top)).sum(-1) / 3


def error_norms(p, labels):
    return np.linalg.norm(p - np.eye(p.shape[-1])[labels], axis=-1)


@pytest.mark.parametrize(
    ("family", "power", "weights"),
    [
        ("entropy_adaptive", 1.5, lambda p, labels: entropy_weights(p) ** 1.5),
        ("error_norm_truncation", 1.1, lambda p, labels: error_norms(p, labels) <= 1.1),
    ],
)
def test_a_weighted_kl_has_no_gradient_through_its_weight(methods, family, power, weights):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, 3, (12, 30)), rng.integers(30, size=12)
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    weight = weights(p, labels).astype(float)
    assert weight.min() < weight.max()

    def total(logits):
        return losses.exact_loss(logits, labels, divergence=family, power=power).sum()

    with jax.enable_x64(True):
        value, slopes = jax.jit(jax.value_and_grad(total))(logits)
    assert float(value) == pytest.approx(-weight @ np.log(p[range(12), labels]), rel=1e-9)
    np.testing.assert_allclose(slopes, weight[:, None] * (p - np.eye(30)[labels]), 1e-9, 1e-15)


@pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-4), (True, 1e-9)])
def test_direct_coverage_is_its_definition_for_short_and_long_answers(methods, wide, tolerance):
    def total(log_prob, k):
        return losses.record_loss(log_prob[None], divergence="direct_coverage", power=k).sum()

    run = jax.jit(jax.value_and_grad(total))
    for k in (1.0, 4.0, 256.0):
        for log_prob in (-1e-4, -0.5, -3.0, -12.0, -29.0, -30.0, -31.0, -900.0):
            with jax.enable_x64(wide):
                got = run(np.array(log_prob), k)
            with mp.workdps(500):
                wanted = definitions.value_and_gradient(
                    lambda x, k=k: -mp.log(1 - (1 - mp.exp(x[0])) ** k), [log_prob]
                )
            np.testing.assert_allclose(got, np.r_[wanted], tolerance, tolerance * 1e-6)


# Each gives a record's loss, from the model's distributions and the labels.
OF_RECORD = {
    "entropy-adaptive": lambda p, y, of_y: -entropy_weights(p) @ np.log(of_y),
    "error norm truncation": lambda p, y, of_y: -np.log(of_y) @ (error_norms(p, y) <= 1.38),
    "anchored": lambda p, y, of_y: np.sum(1 - of_y),  # At the start, the anchor adds nothing.
    "direct coverage": lambda p, y, of_y: -np.log(-np.expm1(16 * np.log1p(-of_y.prod()))),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", OF_RECORD)
def test_a_published_method_trains_on_packed_records(methods, start, tmp_path, method):
    records = write_records(tmp_path / "train.jsonl", 8)
    for split, seed in {"valid": 1, "test": 2}.items():
        write_records(tmp_path / f"{split}.jsonl", 2, seed)
    fields = {"data.prompt_field": "prompt", "batch_size": 8, "window": 32, "max_steps": 1}
    fields["monitor"] = "last"
    config = tuning(start, tmp_path, methods[method] | fields)
    result = pdlm.train(config, tmp_path / "run")["valid"]

    peer = Peer(start)
    total = 0
    tokens = 0
    for record in records:
        prompt = peer.ids(record["prompt"])
        labels = [*peer.ids(record["text"]), peer.bos]
        p = np.exp(peer.distributions([*prompt, *labels[:-1]]))[-len(labels) :]
        total += OF_RECORD[method](p, labels, p[range(len(labels)), labels])
        tokens += len(labels)
    rows = support.metrics(tmp_path / "run")
    assert rows[-1]["train_loss"] == pytest.approx(total / tokens, rel=1e-4)
    assert np.isfinite(result["perplexity"])  # The step's gradient was finite.


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data.source": "text"}, "whole records, and data.source=.* is read as running text"),
        ({"window": 4, "fit_window": False}, r"\d+ of \d+ training records would be cut"),
        ({"loss.estimator": "nce"}, "Set loss.estimator=exact"),
        ({"loss.divergence": "entropy_adaptive", "loss.estimator": "nce"}, "from samples"),
    ],
)
def test_a_run_that_cannot_give_the_loss_its_input_is_refused(
    methods, start, tmp_path, fields, cause
):
    source = tmp_path / "records.jsonl"
    write_records(source)
    fields = methods["direct coverage"] | fields
    if fields.pop("data.source", None):
        source = support.write_corpus(tmp_path / "text")
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.train(tuning(start, source, fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_of_streams_has_no_whole_records(methods, tmp_path):
    with pytest.raises(pdlm.UserError, match=r"whole records.* model\.kind=transformer"):
        config = support.small_config(support.write_corpus(tmp_path), methods["direct coverage"])
        pdlm.train(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "unit"),
    [
        ('Family("mine", lambda log_prob, log_mass, power: -log_prob.sum())', "token"),
        ('LogitsFamily("mine", lambda logits, labels, power: logits)', "token"),
        ('RecordFamily("mine", lambda log_prob, tokens, power: -log_prob.mean())', "record"),
    ],
)
def test_a_loss_of_the_wrong_shape_names_its_file(plugin, start, tmp_path, family, unit):
    load_plugins([plugin(f"pdlm.register(pdlm.losses.{family})").removeprefix("--plugin=")])
    write_records(tmp_path / "records.jsonl")
    fields = {"loss.divergence": "mine", "loss.power": 1, "window": 32}
    with pytest.raises(pdlm.UserError, match=rf"ideas\.py, returned the shape .* each {unit}"):
        pdlm.train(tuning(start, tmp_path / "records.jsonl", fields), tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    "grid",
    [
        {"loss.label_smoothing": [0.1]},
        {"loss.divergence": ["mine"], "loss.power": [1]},  # The plan leaves that power out.
    ],
)
def test_a_dry_run_takes_what_a_sweep_takes(corpus, tmp_path, monkeypatch, grid):
    monkeypatch.setattr(timing, "_measure", lambda config: timing._Costs(10, 1, 0, 0, 0, 0, 0))
    pdlm.register(pdlm.losses.Family("mine", lambda log_prob, log_mass, power: -power * log_prob))
    config = support.small_config(corpus, {"loss.estimator": "exact", "epochs": 1})
    (run,) = pdlm.sweep(config, tmp_path, grid=grid, dry_run=True)
    assert (run["error"], run["seconds"]) == (None, 10)
