"""Text from TensorFlow Datasets, read without TensorFlow."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdlm.errors import UserError, did_you_mean


def open_dataset(name: str, field: str) -> Any:
    """The prepared builder of a data set whose feature `field` is text."""
    # Imported here, because it takes seconds.
    import tensorflow_datasets as tfds

    # Or merely naming a data set would ask Google's storage about it.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        builder = _builder(tfds, name)
        features = builder.info.features
        if field not in features.keys():  # noqa: SIM118 (`in` fails on some feature types)
            hint = did_you_mean(field, features.keys())
            raise UserError(
                f"data.source=tfds:{name} has no feature data.text_field={field!r}. {hint}"
            )
        if not builder.is_prepared():
            download = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=download, file_format="array_record")
        builder.as_data_source()
    except UserError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        known = tfds.list_builders(with_community_datasets=False)
        hint = did_you_mean(re.split("[/:]", name)[0], known, "Check the name, and TFDS_DATA_DIR.")
        raise UserError(f"data.source=tfds:{name} is no TFDS data set. {hint}") from error
    except Exception as error:  # A builder is arbitrary code, and many of them need TensorFlow.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot load data.source=tfds:{name} ({type(error).__name__}: {cause}). Build it "
            f"elsewhere with `tfds build {name} --file_format=array_record`, and point "
            "TFDS_DATA_DIR at the result."
        ) from error
    return builder


def _builder(tfds: Any, name: str) -> Any:
    # What is on disk comes first: it needs neither the data set's code nor the network.
    try:
        dataset, options = tfds.core.naming.parse_builder_name_kwargs(name)
        return tfds.core.read_only_builder.builder_from_files(str(dataset), **options)
    except tfds.core.registered.DatasetNotFoundError:
        return tfds.builder(name, file_format="array_record")


def files_of(builder: Any) -> list[Path]:
    """The files that hold the data set."""
    return sorted(path for path in Path(builder.data_dir).iterdir() if path.is_file())


def texts(builder: Any, split: str, field: str) -> Iterator[str]:
    """The text of each example, in stored order."""
    for number, example in enumerate(builder.as_data_source(split=split), 1):
        value = example[field]
        try:
            yield value if isinstance(value, str) else value.decode()
        except (AttributeError, UnicodeDecodeError):
            raise UserError(
                f"tfds:{builder.name}, {split} example {number}: data.text_field={field!r} holds "
                "no UTF-8 text. Name a text feature."
            ) from None
