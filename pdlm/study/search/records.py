"""The parts of `search.json`. `docs/studies.md` describes them for users."""

from typing import Literal, NotRequired, TypedDict

Comparison = Literal["better", "worse", "within_noise"]
Verdict = (
    Comparison | Literal["nothing_found", "only_scale", "over_cap", "diverged", "no_fair_figure"]
)


class TrialRecord(TypedDict):
    """One trial. Its differences are in nats, from the first trial."""

    name: str  # of its run folder
    family: str
    power: float
    status: Literal["finished", "pruned", "diverged"]
    steps: int
    value: float | None  # the target, in the unit of its name; `None` if the run diverged
    minus_kl: float
    overall_minus_kl: float
    learning_rate: float
    output_scale: float


class SeedRecord(TypedDict):
    """The winner beside kl, on one fresh seed. The differences are in nats."""

    seed: int
    winner: float
    kl: float
    minus_kl: float
    overall_minus_kl: float
    # If the target is a bucket: kl's best temperature under the cap, and the difference there.
    temperature: NotRequired[float]
    minus_tempered_kl: NotRequired[float]


class Conclusion(TypedDict):
    """What the confirmation says of the winner."""

    verdict: Verdict
    confirmation: NotRequired[list[SeedRecord]]
    temperature_verdict: NotRequired[Comparison]
    summary: str
