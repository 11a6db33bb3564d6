"""A model of your own: a stack of GRUs.

    pdlm train --plugin=examples/own_model.py --config.model.kind=gru --workdir=runs/gru
    pdlm generate --plugin=examples/own_model.py --workdir=runs/gru

It only turns embeddings into hidden vectors. pdlm adds the word table, the objective, the devices,
the checkpoints and the evaluation. `python examples/own_model.py` tests it.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import pdlm


class GRU(nn.Module):
    """A `pdlm.CausalModel`. Its state is each layer's last output, `[batch, layers, features]`."""

    config: pdlm.Config

    def initial_state(self, batch: int) -> Array:
        return jnp.zeros((batch, self.config.model.layers, self.config.model.features))

    @nn.compact
    def __call__(self, tokens: pdlm.Tokens, state: Array) -> tuple[Array, Array]:
        model = self.config.model
        x = tokens.dropout(tokens.vectors, model.input_dropout, "input")
        new_state = []
        for layer in range(model.layers):
            rnn = nn.RNN(nn.GRUCell(model.features), return_carry=True)
            # With the lengths, the carry is that of each sequence's last real token.
            carry, x = rnn(x, initial_carry=state[:, layer], seq_lengths=tokens.lengths)
            new_state.append(carry)
        return tokens.dropout(x, model.output_dropout, "output"), jnp.stack(new_state, 1)


FIELDS = ["model.layers", "model.input_dropout", "model.output_dropout"]
pdlm.register(pdlm.causal_kind("gru", GRU, reads=FIELDS))

if __name__ == "__main__":
    pdlm.testing.check_model("gru")
    print("gru passes.")
