"""The paper's presets train as the authors' program does, which is built on `torch.nn.LSTM`."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
import torch

import pdlm
from benchmarks.torch_awd_lstm import Peer
from pdlm.models.lstm import LSTM, LSTMState
from pdlm.study.points import differences
from pdlm.training import corpus_for
from pdlm.training.kind import task_for
from tests import support

STEPS = 5
# The two libraries draw different masks. All else is the preset's, at a small size.
WITHOUT_MASKS = {
    f"model.{name}": 0
    for name in (
        *("row_dropout", "embedding_noise", "input_dropout"),
        *("hidden_dropout", "output_dropout", "weight_dropout"),
    )
}
FIELDS = (
    support.SMALL
    | WITHOUT_MASKS
    | {
        "dtype": "float32",
        "optimizer.weight_decay": 1e-3,  # The preset's would be lost in rounding.
        "optimizer.learning_rate": 5,  # The preset's magnifies rounding tenfold a step.
        "optimizer.clip_norm": 0.1,  # so that every step is clipped
    }
)


def as_torch(params):
    """Returns pdlm's parameters under PyTorch's names. A second bias that is missing is 0."""
    named = {"table": params["tables"]["words"], "bias": params["tables"]["bias"]}
    for index in range(len(params["model"])):
        layer = params["model"][f"layer_{index}"]
        named |= {
            f"layers.{index}.weight_ih_l0": layer["kernel"].T,
            f"layers.{index}.weight_hh_l0": layer["recurrent"].T,
            f"layers.{index}.bias_ih_l0": layer["bias"],
            f"layers.{index}.bias_hh_l0": layer.get("second_bias", 0 * layer["bias"]),
        }
    return {name: torch.tensor(np.array(value)) for name, value in named.items()}


@dataclasses.dataclass
class Stretch:
    """A run's checkpoints after its first step, and `STEPS` steps later."""

    config: pdlm.Config
    before: dict
    after: dict

    @classmethod
    def of(cls, preset, corpus, workdir):
        config, arrays = pdlm.load_config(preset, FIELDS | {"data.source": corpus}), []
        for steps in (1, 1 + STEPS):
            config.max_steps = steps
            pdlm.train(config, workdir)
            arrays.append(support.latest(workdir).arrays)
        return cls(config, *arrays)

    def in_torch(self, trains_both_biases):
        """Returns PyTorch's parameters after the same steps from the same state."""
        config, corpus = self.config, corpus_for(self.config)
        peer = Peer(config, np.ones(len(corpus.vocabulary)))
        peer.model.load_state_dict(as_torch(self.before["params"]))
        carry = [self.before["carry"][str(index)] for index in range(config.model.layers)]
        peer.state = [
            (torch.tensor(layer["hidden"])[None], torch.tensor(layer["cell"])[None])
            for layer in carry
        ]
        for layer in peer.model.layers:
            layer.bias_hh_l0.requires_grad_(trains_both_biases)

        lengths = set()
        for batch in itertools.islice(task_for(config, corpus).batches(config.seed, 0, 1), STEPS):
            (length,) = set(batch.examples.lengths.tolist())
            lengths.add(length)
            peer.step(batch.examples.words[:, : 1 + length])
            gradients = [p.grad for p in peer.model.parameters() if p.requires_grad]
            norm = torch.nn.utils.get_total_norm(gradients)
            assert norm == pytest.approx(config.optimizer.clip_norm, rel=1e-4)  # It was clipped.
        assert len(lengths) > 1  # so the rate has varied
        return peer.model.state_dict()


def largest_gap(ours, theirs):
    return max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)


def with_biases_added(named):
    """Returns the parameters with each layer's two biases as one, which is all that it uses."""
    return {
        name: value + named[name.replace("bias_ih", "bias_hh")] if "bias_ih" in name else value
        for name, value in named.items()
        if "bias_hh" not in name
    }


@pytest.mark.slow
def test_updates_with_two_biases_are_pytorchs(corpus, tmp_path):
    stretch = Stretch.of("paper_ptb", corpus, tmp_path)
    before, after = as_torch(stretch.before["params"]), as_torch(stretch.after["params"])
    assert largest_gap(after, stretch.in_torch(trains_both_biases=True)) < 1e-5
    assert all((after[name] - before[name]).abs().max() > 1e-3 for name in after)


@pytest.mark.slow
def test_updates_with_one_bias_are_pytorchs_only_if_its_second_is_frozen(corpus, tmp_path):
    stretch = Stretch.of("ptb", corpus, tmp_path)
    ours = with_biases_added(as_torch(stretch.after["params"]))
    assert largest_gap(ours, with_biases_added(stretch.in_torch(trains_both_biases=False))) < 1e-5
    assert largest_gap(ours, with_biases_added(stretch.in_torch(trains_both_biases=True))) > 1e-2


def test_the_two_biases_start_as_pytorchs_do():
    units, zeros = 100, np.zeros((1, 100), np.float32)
    arguments = (zeros[None], LSTMState(zeros, zeros), np.ones(1, int))
    ours = jax.jit(LSTM(units, second_bias=True).init)(jax.random.key(0), *arguments)["params"]
    torch.manual_seed(0)
    theirs = torch.nn.LSTM(units, units).bias_hh_l0.detach().numpy()
    for bias in (ours["bias"], ours["second_bias"]):
        assert abs(bias).max() == pytest.approx(abs(theirs).max(), rel=0.02)
        assert bias.std() == pytest.approx(theirs.std(), rel=0.1)
    assert abs(np.corrcoef(ours["bias"], ours["second_bias"])[0, 1]) < 3 / math.sqrt(4 * units)


@pytest.mark.parametrize("name", ["ptb", "wt2"])
def test_a_paper_preset_adds_only_the_second_bias(name):
    changes = differences(pdlm.load_config(name), pdlm.load_config(f"paper_{name}"))
    assert changes == {"model.second_bias": True}
