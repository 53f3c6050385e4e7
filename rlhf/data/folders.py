"""Which files of a folder are read. Splits go by the files' names, as in the datasets library."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlhf.data.text import ending_of
from rlhf.errors import UserError, first_few
from rlhf.utils.console import log, warn

ENDINGS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), TEST),
}
_NOT_DATA = re.compile(
    r"~\$|_|(read_?me|licen[cs]e|copying|changelog|citation)(\b|_)"
    r"|(notes?|notice|requirements)\.txt|(dataset_infos?|config|meta(data)?|manifest|schema|stats)\.json$",
    re.IGNORECASE,
)


def folder_and_split(source: str) -> tuple[Path, str | None] | None:
    """The two parts of a source of the form `FOLDER` or `FOLDER@split`, or None if the source is not a folder."""
    path = Path(source).expanduser()
    if path.exists():
        return (path, None) if path.is_dir() else None
    name, _, split = source.rpartition("@")
    folder = Path(name).expanduser()
    return (folder, split) if name and folder.is_dir() else None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() and any(folder.glob("*.arrow"))


def files_of(folder: Path, split: str | None) -> list[Path]:
    """The files of one split of the folder. A data set that `save_to_disk` wrote counts as one file."""
    splits = _files_by_split(folder)
    if split == ALL:
        return sorted(path for paths in splits.values() for path in paths)
    split = split or _preferred_split(folder, splits, [TRAIN])
    name = split if split in splits else _SPLIT_OF_WORD.get(split.lower())
    if name is None or name not in splits:
        raise UserError(f"'{folder}' has no {split} split. It has {', '.join(splits)}.")
    return splits[name]


def datasets_with_splits(key: str, sources: Sequence[str], preferred: Sequence[str]) -> tuple[str, ...]:
    """The sources of the config key `key`, with each folder as `FOLDER@split`. Prints which files will be read.

    A folder that is given without a split gets the first of the `preferred` splits that it has.
    """
    return tuple(_with_split(key, source, preferred) for source in sources)


def _with_split(key: str, source: str, preferred: Sequence[str]) -> str:
    parts = folder_and_split(source)
    if parts is None:
        return source
    folder, named_split = parts
    split = named_split or _preferred_split(folder, _files_by_split(folder), preferred)
    files = files_of(folder, split)
    if files != [folder]:
        _log_files(key, folder, files)
    if key == "data.train" and preferred[0] == TRAIN and split != TRAIN and not named_split:
        warn(f"{key}: '{folder}' has only a {split} split, so that is what is read.")
    return f"{folder}@{split}"


def _log_files(key: str, folder: Path, used: Sequence[Path]) -> None:
    def listed(paths: Sequence[Path]) -> str:
        return first_few([str(path.relative_to(folder)) for path in paths], 12)

    everything = {*_entries(folder), *files_of(folder, ALL)}
    unused = sorted(everything - set(used) - {path.parent for path in used})
    ending = f", and leaving out {listed(unused)}." if unused else "."
    log(f"{key}: reading {listed(used)} in '{folder}'{ending}")


def _preferred_split(folder: Path, splits: dict[str, list[Path]], preferred: Sequence[str]) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    for name in preferred:
        if name in splits:
            return name
    raise UserError(
        f"'{folder}' has the splits {', '.join(splits)}, and no {preferred[0]} split. "
        f"Name the split to read, as in '{folder}@{next(iter(splits))}'."
    )


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    if is_saved_dataset(folder):
        return {TRAIN: [folder]}
    entries = _entries(folder)
    if (folder / "dataset_dict.json").exists():
        return {_SPLIT_OF_WORD.get(path.name, path.name): [path] for path in entries if is_saved_dataset(path)}

    subfolders = [path for path in entries if path.is_dir() and (path.name == "data" or _split_in_name(path))]
    files = _data_files(folder)
    if not files:
        files = [file for subfolder in subfolders for file in _data_files(subfolder)]
    if not files:
        contents = first_few([path.name for path in entries]) or "nothing"
        raise UserError(
            f"'{folder}' has no data files: it holds {contents}. A data file's name ends in {', '.join(ENDINGS)}."
        )
    splits: dict[str, list[Path]] = {}
    for path in files:
        split_of_subfolder = _split_in_name(path.parent) if path.parent != folder else None
        split = split_of_subfolder or _split_in_name(path) or TRAIN
        splits.setdefault(split, []).append(path)
    return splits


def _data_files(folder: Path) -> list[Path]:
    if is_saved_dataset(folder):
        return [folder]
    files = [path for path in _entries(folder) if _is_data_file(path)]
    # Beside other data files, a text file is taken for a note, unless its name gives it a split.
    without_notes = [path for path in files if ending_of(path) != ".txt" or _split_in_name(path)]
    return without_notes or files


def _is_data_file(path: Path) -> bool:
    return not path.is_dir() and ending_of(path) in ENDINGS and not _NOT_DATA.match(path.name)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _split_in_name(path: Path) -> str | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name)  # myTrainSet has three words
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    splits = sorted({_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD})
    if len(splits) > 1:
        raise UserError(f"The name of '{path}' fits the splits {' and '.join(splits)}. Rename it, or list the files.")
    return splits[0] if splits else None
