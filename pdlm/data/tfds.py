"""Text from TensorFlow Datasets (TFDS), read without TensorFlow.

A data set that is built is a folder with `dataset_info.json` and shards of records. Reading it
needs none of the data set's code. `tfds_building` makes such a folder.
"""

import fnmatch
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pdlm.data import tfds_building, tfds_records
from pdlm.errors import UserError, did_you_mean, os_errors
from pdlm.system import files

_INFO_FILE = "dataset_info.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class Shard(NamedTuple):
    """One file of a split."""

    path: Path
    examples: int


class DatasetInfo(NamedTuple):
    """What `dataset_info.json` says."""

    name: str
    file_format: str
    splits: dict[str, list[Shard]]


class Dataset(NamedTuple):
    """A data set that is built."""

    folder: Path
    info: DatasetInfo


def open_dataset(source: str, field: str) -> Dataset:
    """Returns a data set whose feature `field` is text, and builds it first if need be.

    Args:
        source: A folder, or a name as TFDS writes it: `NAME[/CONFIG][:VERSION]`.
        field: The value of `data.text_field`.
    """
    with os_errors(f"read data.source=tfds:{source}", "Check the folder and its permissions."):
        folder = _in_folder(source) or _by_name(source) or tfds_building.build(source, field)
        dataset = Dataset(folder, _read_info(folder))
    if "train" in dataset.info.splits:
        next(texts(dataset, "train", field), None)  # A wrong field is refused before a long read.
    return dataset


def located(source: str) -> str:
    """Returns a folder as a path that holds in any working directory, and a name as it is."""
    with os_errors(f"read data.source=tfds:{source}", "Check the folder and its permissions."):
        return str(_in_folder(source) or source)


def files_of(dataset: Dataset) -> list[Path]:
    """Returns the files that hold the data set."""
    return sorted(path for path in dataset.folder.iterdir() if path.is_file())


def texts(dataset: Dataset, split: str, field: str) -> Iterator[str]:
    """Yields the text of each example of a split, in stored order."""
    for number, features in enumerate(_examples(dataset, split), 1):
        place = f"tfds:{dataset.info.name}, {split} example {number}"
        if field not in features:
            hint = did_you_mean(field, sorted(features))
            raise UserError(f"{place} has no feature data.text_field={field!r}. {hint}")
        try:
            (value,) = features[field].bytes_list.value
            text = value.decode()
        except ValueError:  # It holds numbers, several texts, or bytes such as an image's.
            raise UserError(
                f"{place}: data.text_field={field!r} holds no UTF-8 text. Name a text feature."
            ) from None
        yield text


def features(dataset: Dataset, split: str) -> list[str]:
    """Returns the names of a split's features."""
    first = next(_examples(dataset, split), None)
    return [] if first is None else sorted(first)


def _examples(dataset: Dataset, split: str) -> Iterator[tfds_records.Features]:
    for shard in dataset.info.splits[split]:
        yield from tfds_records.read(shard.path, dataset.info.file_format, shard.examples)


def _in_folder(source: str) -> Path | None:
    """Returns the data set in the folder that `source` names, or `None` if it is a name."""
    if not source:
        raise UserError("data.source=tfds: names no data set. Give tfds:NAME or tfds:FOLDER.")
    path = files.local_path(source, "data.source").absolute()
    found = _built_in(path, source)
    # A folder that merely has a data set's name, as its downloads may, does not hide that name.
    if found is None and (source.startswith((".", "~")) or Path(source).is_absolute()):
        cause = f"holds no {_INFO_FILE}" if path.exists() else "does not exist"
        raise UserError(
            f"data.source=tfds:{source} {cause}. Give the folder of one data set that is built, "
            "such as ~/tensorflow_datasets/lm1b/1.1.0."
        )
    return found


def _by_name(source: str) -> Path | None:
    """Returns the data set of that name in TFDS's data folder, or `None` if it is not built."""
    import tensorflow_datasets as tfds  # Imported here, because it takes seconds.

    try:
        name, options = tfds.core.naming.parse_builder_name_kwargs(source)
    except ValueError as error:
        raise UserError(
            f"data.source=tfds:{source} is no folder with a data set, and no name. Write a name "
            "as NAME, NAME/CONFIG or NAME/CONFIG:VERSION."
        ) from error
    roots = tfds.core.utils.file_utils.list_data_dirs()
    roots = [files.local_path(root, "TFDS_DATA_DIR") for root in roots]
    config, version = options.pop("config", ""), options.pop("version", "*")
    if name.namespace or options:
        return None  # Only the builder knows where it keeps such a variant.
    found = (_built_in(root / name.name / str(config), source, str(version)) for root in roots)
    return next(filter(None, found), None)


def _built_in(folder: Path, source: str, version: str = "*") -> Path | None:
    """Returns the data set in the folder of a version, of a config, or of all configs."""
    if (folder / _INFO_FILE).is_file():
        return folder
    if newest := _newest_version(folder, version):
        return newest
    if default := _default_config(folder):
        return _newest_version(folder / default, version)
    by_config = {path.name: _newest_version(path, version) for path in sorted(folder.glob("*/"))}
    configs = [config for config, found in by_config.items() if found]
    if len(configs) > 1:
        raise UserError(
            f"data.source=tfds:{source} could be any of {', '.join(configs)} in {folder}. Name "
            f"one, as in tfds:{source.partition(':')[0].rstrip('/')}/{configs[0]}."
        )
    return by_config[configs[0]] if configs else None


def _newest_version(folder: Path, pattern: str) -> Path | None:
    versions = [
        info.parent
        for info in folder.glob(f"*/{_INFO_FILE}")
        if _VERSION.fullmatch(info.parent.name) and fnmatch.fnmatch(info.parent.name, pattern)
    ]
    return max(versions, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


def _default_config(folder: Path) -> str | None:
    """Returns the default config, which TFDS records when it builds any config of a data set."""
    path = folder / ".config" / "metadata.json"
    if not path.is_file():
        return None
    try:
        return str(json.loads(path.read_bytes())["default_config_name"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Name a config, as in tfds:NAME/CONFIG.") from error


def _read_info(folder: Path) -> DatasetInfo:
    import tensorflow_datasets as tfds

    try:
        info = json.loads((folder / _INFO_FILE).read_bytes())
        file_format = info.get("fileFormat") or "tfrecord"  # Older data sets do not say.
        splits = {}
        for split in info.get("splits", []):
            template = tfds.core.naming.ShardedFileTemplate(
                data_dir=folder,
                template=split.get("filepathTemplate"),
                dataset_name=info["name"],
                split=split["name"],
                filetype_suffix=file_format,
            )
            lengths = [int(length) for length in split.get("shardLengths", [])]
            paths = map(Path, template.sharded_filepaths(len(lengths)))
            splits[split["name"]] = list(map(Shard, paths, lengths))
        return DatasetInfo(info["name"], file_format, splits)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / _INFO_FILE} is damaged, or is not from TFDS. Build or copy the data set "
            "again."
        ) from error
