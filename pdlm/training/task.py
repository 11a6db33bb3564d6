"""A task: all that the loop knows about a kind of model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np
from jax import Array

from pdlm.models import Keys, ModelState, Params
from pdlm.noise import Noise, restore_noise
from pdlm.objective import Context, SoftTargets
from pdlm.runs import Checkpoint

Result = dict[str, Any]  # one split's figures, as in `results.json`
Results = dict[str, Result]  # by split
# A pytree of arrays whose leading axis is the batch. Each task has a class of its own for it.
Examples: TypeAlias = Any


class Weights(NamedTuple):
    """All that it takes to read a trained model."""

    params: Params
    noise: Noise
    power: Array
    is_exact: Array | None = None  # as in `State`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Weights":
        """Returns the weights that a checkpoint holds."""
        params: Params = {"model": {}} | checkpoint.kept_params  # An empty dictionary is not saved.
        arrays = checkpoint.arrays
        return cls(params, restore_noise(arrays["noise"]), arrays["power"], arrays.get("is_exact"))


class InitialValues(NamedTuple):
    """Parameters that do not start at random."""

    rows: dict[str, tuple[np.ndarray, np.ndarray]]  # by table, their ids and their values
    modules: dict[str, Params]  # whole parts of `params["model"]`
    tables: dict[str, np.ndarray] | None = None  # whole ones


class Batch(NamedTuple):
    """One step's data. Every array's leading axis is the global batch."""

    examples: Examples
    rate: np.ndarray  # scales the step's learning rate; the same for each example
    # Is present in the steps of `loss.exact_finish`, which so get a program of their own.
    is_exact: np.ndarray | None = None


class Prediction(NamedTuple):
    """What an objective needs from a model.

    A hidden vector may predict a span of consecutive targets. Then `hidden` is `[batch, time,
    features]`, `targets` is `[batch, time + span - 1]`, and `weights` is `[batch, time, span]`.
    """

    hidden: Array  # [batch, ..., features]
    targets: Array  # [batch, ...]
    weights: Array  # [batch, ...]; 0 for padding
    context: Context  # for bigram and trigram noise
    extra_loss: Array | float  # a sum, which is divided by the total weight as the loss is
    carry: ModelState
    log_normalizer: Array | float = 0.0  # [batch, ...] subtracted from all of a target's scores


class Evaluation(NamedTuple):
    """A split's result."""

    result: Result
    metrics: Result  # the part of it that `metrics.jsonl` follows
    reading: Any = None  # whatever else of this pass the task needs to conclude


@runtime_checkable
class Concludes(Protocol):
    """A task whose final results have figures that are too costly for every validation."""

    def conclude(self, weights: Weights, evaluations: dict[str, Evaluation]) -> Results:
        """Returns each split's final result. The evaluations include that of "valid"."""


class Teacher(Protocol):
    """A fixed model that gives a task its targets. Such a task has it as `teacher`."""

    def weights(self) -> Weights:
        """Reads its weights. They lie in the state, but are not saved with it."""

    def fresh_carry(self) -> ModelState:
        """Returns what it carries into an epoch's first step."""

    def teach(
        self, weights: Weights, examples: Examples, carry: ModelState
    ) -> tuple[SoftTargets, ModelState]:
        """Reads the student's examples."""


class Task(Protocol):
    """A kind of model, with its data."""

    # The hidden vectors in a batch, roughly; `None` if neighbours seldom have one shape.
    positions: int | None
    row_rates: dict[str, np.ndarray]  # for some tables, a factor on each row's gradient
    # The peak learning rates of those parts of `params["model"]` that have their own.
    module_rates: dict[str, float]

    @property
    def output(self) -> tuple[str, ...]:
        """The names of the output table and of its bias, if it has one."""

    def init(self, key: Array) -> Params:
        """Returns the initial parameters: `{"tables": {name: [rows, ...]}, "model": the rest}`.

        Only tables can be updated by rows.
        """

    def fresh_carry(self) -> ModelState:
        """Returns what the global batch carries into an epoch's first step."""

    def noise(self) -> Noise:
        """Returns the noise distribution, from the training data."""

    def steps(self, seed: int, epoch: int) -> int:
        """Returns the number of batches in an epoch."""

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        """Yields an epoch's batches from number `cursor` on.

        They depend on nothing but the arguments, so that resuming needs no replay.
        """

    def rows(self, examples: Examples) -> dict[str, Array]:
        """Returns the ids that the examples read in each table."""

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Examples,
        carry: ModelState,
        keys: Keys,
    ) -> Prediction:
        """Runs `params["model"]` for training. `vectors` are the rows that `rows` asked for."""

    def evaluate(self, weights: Weights, split: str) -> Evaluation | None:
        """Measures a held-out split. Without one, the latest checkpoint counts as the best."""


def results_of(
    task: Task, weights: Weights, splits: Sequence[str], validation: Evaluation | None = None
) -> Results:
    """Returns the final figures of some splits. `validation` spares a pass, if it is known."""
    evaluations = {}
    for split in splits:
        known = validation if split == "valid" else None
        evaluations[split] = known or cast(Evaluation, task.evaluate(weights, split))
    if isinstance(task, Concludes):
        return task.conclude(weights, evaluations)
    return {split: evaluation.result for split, evaluation in evaluations.items()}
