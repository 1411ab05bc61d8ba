"""Stream rows from Parquet, a `save_to_disk` folder or the hub, each through its own library."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line, require_extra


def numbered(name: object, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def without_filler(row: dict[str, Any]) -> dict[str, Any]:
    """Remove the nulls from a row's nested objects. A column gives each object the keys of all the others, as nulls."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        return [cleaned(item) for item in value] if isinstance(value, list) else value

    return {column: cleaned(value) for column, value in row.items()}


def parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    require_extra("pyarrow", "train", "Parquet")
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        yield from numbered(path, chain.from_iterable(b.to_pylist() for b in file.iter_batches(64, use_threads=False)))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return is_one_split or (folder / "dataset_dict.json").is_file()


def saved_rows(folder: Path, notes: Counter[str]) -> Iterator[tuple[str, Any]]:
    require_extra("datasets", "train", "a saved data set")
    import datasets

    try:
        rows = datasets.load_from_disk(str(folder))
    except Exception as error:  # from many libraries, each with exception types of its own
        raise InputError(f"cannot read {folder}: {first_line(error)}") from error
    if isinstance(rows, datasets.DatasetDict):
        if "train" not in rows:
            raise InputError(f"{folder} has no train split. Name the folder of one of {list(rows)}.")
        notes["splits other than train skipped"] += len(rows) - 1
        rows = rows["train"]
    return numbered(folder, rows.with_format(None))


def hub_rows(name: str, subset: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    require_extra("datasets", "train", "a hub data set")
    import datasets

    try:
        yield from numbered(name, datasets.load_dataset(name, subset or None, split=split or "train", streaming=True))
    except Exception as error:  # as above
        raise InputError(
            f"there is no file {name!r}, and reading it as a hub data set (NAME[:SUBSET[:SPLIT]]) failed: "
            f"{first_line(error)}"
        ) from error
