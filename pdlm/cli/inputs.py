"""The flags that say how to read a file that is given to a trained model."""

from pdlm.cli.command import Flag

FORMAT = Flag("format", str, None, "text, jsonl, csv, tsv, parquet or conllu; else by name", "NAME")
TEXT_FIELD = Flag("text_field", str, None, "the column of the text, if not the run's", "NAME")
