"""The LSTM against `torch.nn.LSTM`, with the same weights."""

import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdlm.models import recurrent_product
from pdlm.models.lstm import LSTM, LSTMState

pytestmark = pytest.mark.device

TIME, BATCH, INPUTS, FEATURES = 7, 3, 5, 6


def draw(*shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


GATES, STATE = 4 * FEATURES, (BATCH, FEATURES)
# kernel, recurrent, bias, inputs, hidden, cell
POINT = draw(
    (INPUTS, GATES), (FEATURES, GATES), (GATES,), (TIME, BATCH, INPUTS), STATE, STATE, seed=0
)
COTANGENTS = draw((TIME, *STATE), STATE, STATE, seed=1)


def ours(point, lengths, reverse, dtype=jnp.float32):
    kernel, recurrent, bias, inputs, *state = point
    params = {"params": {"kernel": kernel, "recurrent": recurrent, "bias": bias}}
    outputs, state = LSTM(FEATURES, dtype=dtype).apply(
        params, inputs, LSTMState(*state), np.array(lengths), reverse=reverse
    )
    return [outputs, *state]


def pytorchs(lengths, reverse):
    torch = pytest.importorskip("torch")
    rnn = torch.nn.utils.rnn
    kernel, recurrent, bias, inputs, h, c = point = [
        torch.tensor(x, requires_grad=True) for x in POINT
    ]
    weights = {
        "weight_ih": kernel.T,
        "weight_hh": recurrent.T,
        "bias_ih": bias,
        "bias_hh": torch.zeros(GATES),
    }
    weights = {f"{name}_l0{side}": x for name, x in weights.items() for side in ("", "_reverse")}
    packed = rnn.pack_padded_sequence(inputs, lengths, enforce_sorted=False)
    state = (torch.stack([h, h]), torch.stack([c, c]))
    outputs, (h, c) = torch.func.functional_call(
        torch.nn.LSTM(INPUTS, FEATURES, bidirectional=True), weights, (packed, state)
    )
    side = int(reverse)
    results = [
        rnn.pad_packed_sequence(outputs, total_length=TIME)[0].split(FEATURES, -1)[side],
        h[side],
        c[side],
    ]
    gradients = torch.autograd.grad(results, point, list(map(torch.tensor, COTANGENTS)))
    return [x.detach().numpy() for x in results], [x.numpy() for x in gradients]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[7, 7, 7], [6, 1, 4]])
@pytest.mark.parametrize("way", ["_plain", "_weights_first", "_by_blocks"])
def test_outputs_and_gradients_equal_pytorchs(lengths, reverse, way, monkeypatch):
    monkeypatch.setattr(recurrent_product, "_choose", lambda *_: getattr(recurrent_product, way))
    results, backward = jax.vjp(lambda point: ours(point, lengths, reverse), POINT)
    chex.assert_trees_all_close(
        (results, *backward(COTANGENTS)), pytorchs(lengths, reverse), atol=1e-4, rtol=0
    )


def test_an_empty_sequence_keeps_its_state():
    outputs, hidden, cell = ours(POINT, [0, 7, 7], False)
    assert not outputs[:, 0].any()
    np.testing.assert_array_equal([hidden[0], cell[0]], [POINT[4][0], POINT[5][0]])


def test_bfloat16_products_keep_float32_state_and_gradients():
    results, backward = jax.vjp(lambda point: ours(point, [6, 1, 4], False, "bfloat16"), POINT)
    chex.assert_type(jax.tree.leaves((results, backward(COTANGENTS))), jnp.float32)
    chex.assert_trees_all_close(results, ours(POINT, [6, 1, 4], False), atol=0.1)


def test_runs_under_vmap_get_their_own_results_and_gradients():
    def one_run(point):
        results, backward = jax.vjp(lambda point: ours(point, [6, 1, 4], False), point)
        return results, backward(COTANGENTS)

    points = [POINT, [-0.5 * x for x in POINT]]
    together = jax.jit(jax.vmap(one_run))(jax.tree.map(lambda *xs: np.stack(xs), *points))
    for run, point in enumerate(points):
        own = jax.tree.map(operator.itemgetter(run), together)
        chex.assert_trees_all_close(own, one_run(point), atol=1e-4, rtol=0)
