"""Distilling on answers that the student draws inside the step."""

import json

import jax
import numpy as np
import pytest
import torch

import pdlm
from pdlm.evaluation import Weights
from pdlm.language.packed_task import PackedTask
from pdlm.models import Keys
from pdlm.training import Frozen, corpus_for, resolve_config, task_for
from pdlm.training.resuming import settle
from tests import support
from tests.language.tiny_models import Peer, save_tiny, tuning, write_records

JSD = {"loss.divergence": "jsd", "loss.power": 0.3}
REVERSE_KL = {"loss.divergence": "reverse_kl"}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_policy")
    save_tiny(folder / "student", "gpt2", n_layer=1)
    save_tiny(folder / "teacher", "gpt2", seed=1, n_layer=1, n_embd=24)
    write_records(folder / "records.jsonl")
    return folder


def config_in(setup, fields=None):
    own = {"distill.teacher": setup / "teacher", "distill.on_policy": 1, "window": 32}
    own |= {"data.prompt_field": "prompt"} | (fields or {})
    return tuning(setup / "student", setup / "records.jsonl", own)


def task_of(config):
    config = settle(resolve_config(config), None)
    return task_for(config, corpus_for(config))


def arguments_of(task, setup):
    """The student's parameters, and the other arguments of the first step's loss."""
    params = pdlm.load(model=setup / "student")._weights.params
    teacher = jax.device_put(task.load_frozen())
    frozen = Frozen(task.noise(), np.float32(task.config.loss.power), teacher)
    batch = next(task.batches(0, 0, 0))._replace(carry=task.fresh_carry())
    return params, frozen, batch, Keys.for_batch(jax.random.key(0), task.config.batch_size)


def texts_in(records):
    lengths = records.lengths.ravel()
    rows = records.ids.reshape(len(lengths), -1)
    return [tuple(row[: 1 + n]) for row, n in zip(rows.tolist(), lengths, strict=True) if n]


def test_an_epoch_has_the_steps_of_fixed_text_and_each_record_once(setup):
    fixed = task_of(config_in(setup, {"distill.on_policy": 0}))
    task = task_of(config_in(setup, {"distill.on_policy": 0.3}))
    assert type(fixed) is PackedTask
    batches = [batch.examples for batch in task.batches(0, 0, 0)]
    assert len(batches) == task.steps(0, 0) == fixed.steps(0, 0)
    wanted = [(one.before, *one.ids.tolist()) for one in fixed._train.streams()]
    assert sorted(text for batch in batches for text in texts_in(batch)) == sorted(wanted)
    support.assert_same([batch.examples for batch in task.batches(0, 0, 2)], batches[2:])

    many = [batch.examples for epoch in range(30) for batch in task.batches(0, epoch, 0)]
    drawn = sum(np.count_nonzero(batch.prompt_lengths) for batch in many)
    assert drawn / (30 * len(wanted)) == pytest.approx(0.3, abs=0.01)


def test_the_loss_is_the_divergence_on_the_students_own_answers(setup):
    task = task_of(config_in(setup, REVERSE_KL | {"distill.on_policy": 0.5}))
    params, frozen, batch, keys = arguments_of(task, setup)
    seen = []

    def answered_rows(*arguments, real=task.answered_rows):
        seen.append(real(*arguments))
        return seen[-1]

    task.answered_rows = answered_rows
    loss, rows = jax.device_get(jax.jit(lambda: (task.loss(params, frozen, batch, keys), *seen))())

    student, teacher = Peer(setup / "student"), Peer(setup / "teacher")
    given = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch.examples)
    total, count, kinds = 0, 0, set()
    for row in np.flatnonzero(given.lengths):
        length, prompt = rows.lengths[row], given.prompt_lengths[row]
        text = [rows.words[row, 0], *rows.targets[row, :length]]
        own = given.ids[row, : 1 + given.lengths[row]].tolist()
        assert rows.words[row, :length].tolist() == text[:-1]
        assert text[:prompt] == own[:prompt] and (text != own) == bool(prompt)
        kinds.add(bool(prompt))
        first = given.is_target[row].argmax()
        log_p, log_a = (peer.distributions(text[:-1])[first:] for peer in (student, teacher))
        total += np.sum(np.exp(log_p) * (log_p - log_a))
        count += length - first
    assert kinds == {True, False} and loss.token_count == count
    assert loss.objective == pytest.approx(total, rel=1e-4)


@pytest.mark.slow
def test_answers_are_drawn_from_the_student_and_end_at_its_end_token(setup):
    task = task_of(config_in(setup))
    params, frozen, batch, _ = arguments_of(task, setup)
    peer = Peer(setup / "student")
    weights = Weights(params, frozen.noise, frozen.power)
    keys = jax.random.split(jax.random.key(0), (40, *batch.examples.lengths.shape))
    rows = jax.jit(jax.vmap(lambda keys: task.answered_rows(weights, batch.examples, keys)))(keys)
    rows = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), rows)

    is_target = rows.weights > 0
    with torch.no_grad():
        logits = peer.model(torch.tensor(rows.words, dtype=int)).logits
    log_p = logits.log_softmax(-1).numpy()[is_target]
    answers = rows.targets[is_target]
    mean = np.sum(np.exp(log_p) * log_p, -1)
    surprise = np.sum(log_p[range(len(answers)), answers] - mean)
    assert abs(surprise) < 4 * np.sum(np.exp(log_p) * (log_p - mean[:, None]) ** 2) ** 0.5
    is_end = is_target & (rows.targets == peer.bos)
    assert is_end.any() and not (is_end[:, :-1] & is_target[:, 1:]).any()


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(JSD, marks=pytest.mark.slow),
        *(
            pytest.param(fields, marks=pytest.mark.exhaustive)
            for fields in (
                {},
                REVERSE_KL,
                *({"loss.divergence": name, "loss.power": 0.1} for name in ("skew_kl", "alpha")),
                {"loss.divergence": "skew_reverse_kl", "loss.power": 0.1},
                *({"loss.divergence": name, "loss.power": 1.3} for name in ("beta", "gamma")),
            )
        ),
    ],
    ids=str,
)
def test_a_student_that_equals_its_teacher_has_no_gradient(setup, fields):
    task = task_of(config_in(setup, fields | {"distill.teacher": setup / "student"}))
    params, frozen, batch, keys = arguments_of(task, setup)

    @jax.jit
    def largest_gradient(params):
        gradients = jax.grad(lambda x: task.loss(x, frozen, batch, keys).objective)(params)
        return jax.numpy.stack([abs(x).max() for x in jax.tree.leaves(gradients)]).max()

    other = jax.tree.map(lambda x: 1.5 * x, params)
    assert largest_gradient(params) < 1e-4 * largest_gradient(other)


RUN = {"distill.on_policy": 0.7, "batch_size": 6, "max_steps": 4, "optimizer.horizon": 2}
RUN |= REVERSE_KL | {"epochs": 2, "model.hidden_dropout": 0.1}


@pytest.fixture(scope="module")
def unbroken(setup):
    pdlm.train(config_in(setup, RUN), setup / "unbroken")
    return setup / "unbroken"


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(setup, unbroken, tmp_path):
    pdlm.train(config_in(setup, RUN | {"max_steps": 1}), tmp_path)
    pdlm.train(config_in(setup, RUN), tmp_path)
    support.assert_same(support.latest(tmp_path).arrays, support.latest(unbroken).arrays)


@pytest.mark.parametrize(
    ("devices", "fields"),
    [
        pytest.param(2, {"accumulate": 2}, marks=pytest.mark.slow),
        pytest.param(4, {"sharding": "fsdp"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_devices_and_parts_change_only_rounding(setup, unbroken, tmp_path, devices, fields):
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    arguments = ["train", f"--config={unbroken / 'config.json'}", f"--workdir={tmp_path}", *flags]
    support.finish(support.start(arguments, devices))
    for found, wanted in zip(support.metrics(tmp_path), support.metrics(unbroken), strict=True):
        for name in ("train_loss", "valid_perplexity"):
            assert found[name] == pytest.approx(wanted[name], rel=1e-3)


@pytest.mark.slow
def test_an_adapter_learns_from_its_own_answers(setup, tmp_path):
    fields = REVERSE_KL | {"lora.rank": 4, "loss.anchor": 0.01, "epochs": 4}
    pdlm.train(config_in(setup, fields), tmp_path)
    first, *_, last = (row["train_loss"] for row in support.metrics(tmp_path))
    assert last < 0.9 * first


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"distill.teacher": None}, "distill.teacher"),
        ({"distill.on_policy": 1.5}, "from 0 to 1"),
        ({"distill.on_policy": -0.1}, "from 0 to 1"),
        ({"distill.weight": 0.5}, "distill.weight"),
        ({"data.prompt_field": None, "data.source": "plain.jsonl"}, "prompts"),
        ({"init_from": None, "model.kind": "lstm", "data.tokenizer": "teacher"}, "transformer"),
    ],
)
def test_refusals_name_the_field(setup, tmp_path, monkeypatch, fields, cause):
    monkeypatch.chdir(setup)
    lines = support.toy_text(60, 0).splitlines()
    (setup / "plain.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in lines))
    with pytest.raises(pdlm.UserError, match=r"distill\.on_policy") as error:
        pdlm.train(config_in(setup, fields), tmp_path / "run")
    assert cause in str(error.value) and not (tmp_path / "run").exists()
