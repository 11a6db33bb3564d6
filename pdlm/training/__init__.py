"""The state of a run, its step and its loop. They serve every kind of model and name none."""

from pdlm.training.alike import can_have_company, can_join
from pdlm.training.corruption import CLEAN, replacements
from pdlm.training.kind import (
    Commands,
    Figure,
    Kind,
    MakeTask,
    corpus_for,
    monitored,
    monitored_key,
    spelling_of,
    task_for,
)
from pdlm.training.launch import Launch, check_devices, launched, resolved
from pdlm.training.ledger import OnMetrics, check_callback
from pdlm.training.notes import tell
from pdlm.training.population import TooMany
from pdlm.training.pretrained import (
    Lookup,
    locate_sources,
    located,
    located_model,
    read_vectors,
    rows_for,
)
from pdlm.training.refusals import check_new_run, check_within_schedule
from pdlm.training.run import train_and_evaluate
from pdlm.training.source_models import check_sources, source_checksums
from pdlm.training.step import Trainer
from pdlm.training.tables import initial_bias, initial_tables, noise_for
from pdlm.training.task import (
    Batch,
    Evaluation,
    Examples,
    InitialValues,
    Prediction,
    Result,
    Results,
    Weights,
)
from pdlm.training.together import Member, train_together
from pdlm.training.trainers import compiled_fields
from pdlm.training.word_table import input_table, read_word_table

__all__ = [
    "CLEAN",
    "Batch",
    "Commands",
    "Evaluation",
    "Examples",
    "Figure",
    "InitialValues",
    "Kind",
    "Launch",
    "Lookup",
    "MakeTask",
    "Member",
    "OnMetrics",
    "Prediction",
    "Result",
    "Results",
    "TooMany",
    "Trainer",
    "Weights",
    "can_have_company",
    "can_join",
    "check_callback",
    "check_devices",
    "check_new_run",
    "check_sources",
    "check_within_schedule",
    "compiled_fields",
    "corpus_for",
    "initial_bias",
    "initial_tables",
    "input_table",
    "launched",
    "locate_sources",
    "located",
    "located_model",
    "monitored",
    "monitored_key",
    "noise_for",
    "notes",
    "read_vectors",
    "read_word_table",
    "replacements",
    "resolved",
    "resuming",
    "rows_for",
    "source_checksums",
    "spelling_of",
    "task_for",
    "tell",
    "train_and_evaluate",
    "train_together",
]
