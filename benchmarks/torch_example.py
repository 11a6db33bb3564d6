"""A tied two-layer LSTM of 200 units in plain PyTorch, with the settings of PyTorch's example.

It prints each epoch's validation perplexity. Arguments: the device, the dtype, and NumPy files
of the training and validation ids.
"""

import itertools
import math
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_UNITS, _DROPOUT, _RATE, _CLIP, _BATCH, _WINDOW = 200, 0.2, 20.0, 0.25, 20, 35


class Model(nn.Module):
    def __init__(self, words: int, dtype: str) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(words, _UNITS).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(words))
        self.lstm, self.drop = nn.LSTM(_UNITS, _UNITS, 2, dropout=_DROPOUT), nn.Dropout(_DROPOUT)
        self.autocast = dtype == "bfloat16"

    def losses(self, streams: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Yields each window's mean loss and tokens, with the state carried between windows."""
        state = None
        for start in range(0, len(streams) - 1, _WINDOW):
            words = streams[start : start + _WINDOW + 1]
            with torch.autocast(streams.device.type, torch.bfloat16, enabled=self.autocast):
                x, state = self.lstm(self.drop(functional.embedding(words[:-1], self.table)), state)
                logits = functional.linear(self.drop(x), self.table, self.bias)
                loss = functional.cross_entropy(logits.flatten(0, 1), words[1:].flatten())
            state = tuple(part.detach() for part in state)
            yield loss, words[1:].numel()


def main(device: str, dtype: str, *files: str) -> None:
    torch.manual_seed(0)
    texts = [torch.from_numpy(np.load(file)).long().to(device) for file in files]
    train, valid = (x[: len(x) - len(x) % _BATCH].view(_BATCH, -1).T.contiguous() for x in texts)
    model = Model(int(train.max()) + 1, dtype).to(device)
    optimizer, best = torch.optim.SGD(model.parameters(), _RATE), math.inf
    for epoch in itertools.count(1):
        for loss, _ in model.train().losses(train):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
            optimizer.step()
        with torch.no_grad():
            total = sum(loss * tokens for loss, tokens in model.eval().losses(valid))
        perplexity = math.exp(total / valid[1:].numel())
        print(f"epoch {epoch}: valid perplexity {perplexity:.2f}", flush=True)
        if perplexity >= best:
            optimizer.param_groups[0]["lr"] /= 4
        best = min(best, perplexity)


if __name__ == "__main__":
    main(*sys.argv[1:])
