import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm import optim

observe = jax.jit(optim.observe)


def first_trigger(validation_losses, patience):
    state = optim.nt_asgd(1.0, patience=patience).init(jnp.zeros(1))
    for epoch, loss in enumerate(validation_losses, 1):
        state = observe(state, float(loss))
        if optim.is_averaging(state):
            return epoch
    return None


def test_averaging_starts_at_the_twelfth_of_these_losses():
    assert first_trigger([5, 4, 3, 2.9, 2.8, 2.7, 2.75, 2.72, 2.71, 2.73, 2.74, 2.76], 5) == 12


@given(st.lists(st.integers(0, 9), max_size=15), st.integers(0, 4))
def test_the_trigger_follows_its_definition(values, patience):
    worse = [
        i + 1 for i in range(patience + 1, len(values)) if values[i] > min(values[: i - patience])
    ]
    assert first_trigger(values, patience) == next(iter(worse), None)


@pytest.mark.device
def test_steps_and_average_match_pytorchs_asgd():
    torch = pytest.importorskip("torch")
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.25),
        optax.add_decayed_weights(0.01),
        optim.nt_asgd(3.0, patience=0),
    )
    params = jnp.array([1.0, -2.0])
    state = observe(observe(optimizer.init(params), 1.0), 2.0)
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    peer, iterates = torch.optim.ASGD([weight], lr=3.0, t0=0, lambd=0, weight_decay=0.01), []
    for gradient in np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32):
        updates, state = optimizer.update(jnp.asarray(gradient), state, params)
        params = optax.apply_updates(params, updates)
        weight.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([weight], 0.25)
        peer.step()
        iterates.append(weight.detach().numpy().copy())
    np.testing.assert_allclose(params, iterates[-1], rtol=1e-5)
    np.testing.assert_allclose(optim.averaged_params(state), np.mean(iterates, 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("restarts", "validation_losses", "forced_at", "expected"),
    [
        (0, [3, 2, 1, 0], None, 5),  # never triggered: the latest iterate
        (0, [1, 2, 3, 4], None, 4),  # iterates 3, 4, 5
        (1, [1, 2, 3, 4], None, 4.5),  # restarted once, not twice
        (1, [1, 2, 0, 0], 4, 5),  # forced
        (1, [2, 1, 2, 0], 2, 4.5),  # forcing does nothing before the trigger
    ],
)
def test_restarts(restarts, validation_losses, forced_at, expected):
    optimizer, params = optim.nt_asgd(1.0, patience=0, restarts=restarts), jnp.zeros(())
    state = optimizer.init(params)
    for epoch, loss in enumerate([*validation_losses, None], 1):
        updates, state = optimizer.update(-jnp.ones(()), state, params)
        params += updates
        if loss is not None:
            state = observe(state, float(loss), restart=epoch == forced_at)
    assert optim.averaged_params(state) == pytest.approx(expected)


def test_misuse_is_refused():
    optimizer = optim.nt_asgd(1.0)
    with pytest.raises(ValueError, match="pass `params`"):
        optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))
    with pytest.raises(ValueError, match="found 0"):
        optim.averaged_params(optax.sgd(1.0).init(jnp.ones(1)))
