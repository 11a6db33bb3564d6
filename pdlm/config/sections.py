"""The fields of a run, in their sections. `data.py` and `models.py` have further ones.

A default may change. `runs/migrations/runs.py` then needs its earlier value, for stored runs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pdlm import limits
from pdlm.config.data import DataConfig
from pdlm.config.fields import (
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    RATE,
    NotGiven,
    Rule,
    Section,
    between,
    field,
    section,
)
from pdlm.config.models import (
    BertConfig,
    CharactersConfig,
    ModelConfig,
    TaggerConfig,
    TransformerConfig,
    VectorsConfig,
)
from pdlm.losses import Estimator, Family
from pdlm.noise import NoiseKind

_FRACTION = Rule(lambda x: 0 <= x <= 1, "from 0 to 1")
BUCKETS = Rule(
    lambda x: (
        0 < x <= limits.BUCKETS if isinstance(x, int) else 0 < len(set(x)) == len(x) and min(x) > 0
    ),
    f"a number from 1 to {limits.BUCKETS}, or distinct training counts above 0 such as 1000,100,10",
)
# Past these, scores that are divided by it leave float32's range.
TEMPERATURE = Rule(lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6")
# The figures of answers, each with its k. More is better.
PASS_AT = {"pass@1": 1, "pass@4": 4, "pass@16": 16}
ANSWER_METRICS = ("greedy", *PASS_AT)
SEED = Rule(lambda x: 0 <= x < 2**32, "from 0 to 4294967295")


def _has_power(loss: "LossConfig") -> bool:
    return Family.named(loss.divergence).has_power


def _has_second_power(loss: "LossConfig") -> bool:
    return Family.named(loss.divergence).has_second_power


def _samples(loss: "LossConfig") -> bool:
    return Estimator.named(loss.estimator).samples


def _distorts(loss: "LossConfig") -> bool:
    return _samples(loss) and NoiseKind.named(loss.noise).uses_distortion


@dataclass(kw_only=True)
class LossConfig(Section):
    """The objective: a divergence, an estimator and a noise distribution."""

    divergence: str = field("kl", "the family")
    power: float = field(
        NotGiven(1),
        "the family's power, which must be given; kl has none",
        FINITE,
        is_compiled=False,
        has_effect=_has_power,
    )
    second_power: float = field(
        NotGiven(0), "alpha_beta: its β, where power is its α", FINITE, has_effect=_has_second_power
    )
    estimator: str = field("exact", "how the loss is computed")
    samples: int = field(
        1024, "k, the number of noise samples", POSITIVE, is_size=True, has_effect=_samples
    )
    noise: str = field("unigram", "what samples are drawn from", has_effect=_samples)
    distortion: float = field(
        1.0, "the power that unigram counts are raised to", NOT_NEGATIVE, has_effect=_distorts
    )
    per_token: bool = field(
        False,
        "draw samples for each token, not once a batch; bigram and trigram always do",
        has_effect=_samples,
    )
    mask_hits: bool = field(
        False, "drop samples equal to the target; importance always does", has_effect=_samples
    )
    replacement: bool = field(
        True, "false draws distinct samples, which a batch shares", has_effect=_samples
    )
    exact_finish: float = field(
        0.0, "this last share of the steps uses the exact loss", _FRACTION, has_effect=_samples
    )
    label_smoothing: float = field(
        0.0, "exact kl: the share of each target that is spread over all words", RATE
    )
    anchor: float = field(
        0.0, "the weight of kl from the starting model, which is init_from", NOT_NEGATIVE
    )
    calibrated: bool | None = field(
        None,
        "read the model through its family's calibration; none: unless init_from was trained "
        "otherwise",
        is_set_at_launch=True,
    )


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    """How gradients become updates."""

    name: str = field(
        "adamw", "the optimiser; asgd is triggered averaged SGD", ("adamw", "asgd", "sgd")
    )
    learning_rate: float = field(0.003, "the peak rate", POSITIVE)
    schedule: str = field(
        "constant", "the rate's fall to 1% of its peak", ("constant", "linear", "cosine")
    )
    warmup_steps: int = field(
        0, "steps over which the rate rises to its peak", between(0, limits.WARMUP_STEPS)
    )
    warmup_share: float | None = field(
        0.5, "a short run warms up for at most this share of its schedule", _FRACTION
    )
    horizon: int | None = field(
        None,
        "epochs that the schedule spans; none: `epochs` at first launch",
        POSITIVE,
        is_set_at_launch=True,
    )
    clip_norm: float | None = field(None, "largest global norm of a gradient", POSITIVE)
    weight_decay: float = field(0.0, "decay, as a multiple of the rate", NOT_NEGATIVE)
    moment_floor: float = field(
        0.01,
        "adamw: add this share of a table's mean second moment to each row's",
        NOT_NEGATIVE,
        has_effect=lambda optimizer: optimizer.name == "adamw",
    )
    patience: int = field(
        5, "asgd: recent epochs that the trigger ignores", NOT_NEGATIVE, is_size=True
    )
    restart_average: bool = field(False, "asgd: restart once, at a second trigger or half-way")
    updates: str = field("dense", "update whole tables, or only the rows read", ("dense", "rows"))


def _has_teacher(distill: "DistillConfig") -> bool:
    return distill.teacher is not None


@dataclass(kw_only=True)
class DistillConfig(Section):
    """A teacher, whose distribution over the next token is a language model's target."""

    teacher: str | None = field(
        None,
        "a run, a model folder or a hub name, with the same tokenizer",
        on_resume="free",
        is_path=True,
    )
    temperature: float = field(
        1.0, "divides both models' logits", POSITIVE, has_effect=_has_teacher
    )
    weight: float = field(
        1.0,
        "the teacher's share of the loss; the rest is kl on the text's own token",
        Rule(lambda x: 0 < x <= 1, "above 0 and at most 1"),
        has_effect=_has_teacher,
    )
    on_policy: float = field(
        0.0,
        "the share of records whose answer the student draws itself",
        Rule(lambda x: 0 <= x <= 1, "from 0 to 1"),
    )


def _has_adapter(lora: "LoraConfig") -> bool:
    return lora.rank > 0


@dataclass(kw_only=True)
class LoraConfig(Section):
    """A low-rank adapter, which trains while the weights of `init_from` stay as they are."""

    rank: int = field(0, "the adapter's rank; 0 trains all weights", between(0, limits.LORA_RANK))
    alpha: float = field(
        32.0, "the adapter is scaled by alpha / rank", POSITIVE, has_effect=_has_adapter
    )
    targets: str | None = field(
        None,
        "the modules to adapt, by peft's names, such as q_proj,v_proj; none: all dense layers",
        has_effect=_has_adapter,
    )


@dataclass(kw_only=True)
class CorruptionConfig(Section):
    """Wrong training targets for a language model or a tagger. Held-out text stays clean."""

    share: float = field(0.0, "share of the training targets that are wrong", RATE)
    pattern: str = field(
        "random",
        "random: any other word or tag; systematic: always the same other one",
        ("random", "systematic"),
        has_effect=lambda corruption: corruption.share > 0,
    )


@dataclass(kw_only=True)
class EvalConfig(Section):
    """How held-out text is read."""

    buckets: int | tuple[int, ...] = field(
        5, "a number of buckets, or the training counts at their edges", BUCKETS
    )
    streams: int = field(
        16, "contiguous parts that are read side by side", between(1, limits.STREAMS)
    )
    every: int | None = field(
        None, "also validate every so many steps", POSITIVE, is_compiled=False
    )
    other: str | None = field(
        None,
        "a file of another text, read before and after training, on which forgetting shows",
        on_resume="free",
        is_path=True,
        is_compiled=False,
    )


def _has_checker(answers: "AnswersConfig") -> bool:
    return answers.checker is not None


_OF_ANSWERS: dict[str, Any] = {"has_effect": _has_checker, "is_compiled": False}


@dataclass(kw_only=True)
class AnswersConfig(Section):
    """How a language model is judged by its answers to the held-out prompts."""

    checker: str | None = field(
        None, "what scores an answer; none: no answers are drawn", is_compiled=False
    )
    samples: int = field(
        16, "answers for each prompt and temperature", between(1, limits.SAMPLES), **_OF_ANSWERS
    )
    tokens: int | None = field(
        None,
        "an answer's greatest length; none: twice the longest text of validation",
        between(1, limits.DRAWN_TOKENS),
        can_be_auto=True,
        **_OF_ANSWERS,
    )
    prompts: int = field(500, "the most prompts of a split to judge", POSITIVE, **_OF_ANSWERS)
    field: str | None = field(  # It comes last, since it hides the function.
        None, "the record's right answer, or its list of them; none: its text", **_OF_ANSWERS
    )


class Origin(NamedTuple):
    """What `load_config` made a config from."""

    preset: str | None = None  # `None` for the defaults
    given: frozenset[str] = frozenset()  # the fields that the user set


@dataclass(kw_only=True)
class Config(Section):
    """Everything that decides a run. `pdlm.load_config` gives a tuned one to start from."""

    origin = Origin()  # It is no field: it decides nothing, and is not stored.

    data: DataConfig = section(DataConfig)
    model: ModelConfig = section(ModelConfig)
    loss: LossConfig = section(LossConfig)
    optimizer: OptimizerConfig = section(OptimizerConfig)
    eval: EvalConfig = section(EvalConfig)
    vectors: VectorsConfig = section(VectorsConfig, is_optional=True)
    characters: CharactersConfig = section(CharactersConfig, is_optional=True)
    bert: BertConfig = section(BertConfig, is_optional=True)
    tagger: TaggerConfig = section(TaggerConfig, is_optional=True)
    corruption: CorruptionConfig = section(CorruptionConfig, is_optional=True)
    transformer: TransformerConfig = section(TransformerConfig, is_optional=True)
    distill: DistillConfig = section(DistillConfig, is_optional=True)
    lora: LoraConfig = section(LoraConfig, is_optional=True)
    answers: AnswersConfig = section(AnswersConfig, is_optional=True)
    init_from: str | None = field(
        None,
        "a run, a model folder or a hub name: its weights, shape and tokenizer start this run",
        on_resume="free",
        is_path=True,
    )
    monitor: str | None = field(
        None,
        "the validation figure that picks the best checkpoint, or the last one; none: greedy with "
        "a checker, or else the perplexity that is fair to the objective",
        ("raw", "calibrated", "known", "last", *ANSWER_METRICS),
        is_set_at_launch=True,
    )
    epochs: int = field(
        1, "passes over the training text", POSITIVE, on_resume="grow", is_compiled=False
    )
    max_steps: int | None = field(
        None, "stop after this many steps", POSITIVE, on_resume="grow", is_compiled=False
    )
    early_stopping: int | None = field(
        None,
        "stop after this many validations without a new best",
        POSITIVE,
        on_resume="grow",
        is_compiled=False,
    )
    batch_size: int = field(32, "sequences in a step, over all devices", POSITIVE, is_size=True)
    accumulate: int = field(
        1, "read a step's batch in this many parts, to save memory", POSITIVE, on_resume="free"
    )
    sharding: str = field(
        "replicated",
        "fsdp splits the weights, their gradients and the optimiser's state over the devices",
        ("replicated", "fsdp"),
        on_resume="free",
    )
    window: int = field(
        35,
        "tokens of a sequence in a step; for lbl and vectors, words of context",
        POSITIVE,
        is_size=True,
    )
    fit_window: bool = field(
        False, "a transformer's window grows to hold each record; giving `window` turns this off"
    )
    random_windows: bool = field(False, "draw each window's length, and scale the rate with it")
    seed: int = field(
        0, "decides the initial weights, windows, masks and samples", SEED, is_compiled=False
    )
    dtype: str = field("float32", "precision of matrix products", ("float32", "bfloat16", "auto"))
    checkpoint_minutes: float = field(
        15.0, "time between checkpoints within an epoch", POSITIVE, on_resume="free"
    )
