"""Which files of a folder are read. Splits go by the files' names, as in the datasets library."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlhf.console import say, warn
from rlhf.data.text import ending_of
from rlhf.errors import UserError, some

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
    """For `FOLDER` or `FOLDER@split`. None for any other source."""
    name, _, split = source.rpartition("@")
    if (whole := Path(source).expanduser()).exists():
        return (whole, None) if whole.is_dir() else None
    return (Path(name).expanduser(), split) if name and Path(name).expanduser().is_dir() else None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() and any(folder.glob("*.arrow"))


def files_of(folder: Path, split: str | None) -> list[Path]:
    """A dataset that `save_to_disk` wrote counts as one file."""
    splits = _splits(folder)
    if split == ALL:
        return sorted(path for paths in splits.values() for path in paths)
    split = split or _preferred(folder, splits, [TRAIN])
    if (name := split if split in splits else _SPLIT_OF_WORD.get(split.lower())) not in splits:
        raise UserError(f"'{folder}' has no {split} split. It has {', '.join(splits)}.")
    return splits[str(name)]


def chosen_sources(key: str, sources: Sequence[str], preferred: Sequence[str]) -> tuple[str, ...]:
    """Each folder with the first of the `preferred` splits that it has. It says which files are read."""
    chosen = []
    for source in sources:
        if found := folder_and_split(source):
            folder, split = found
            is_asked_for, split = bool(split), split or _preferred(folder, _splits(folder), preferred)
            used, source = files_of(folder, split), f"{folder}@{split}"
            if used != [folder]:
                _list_files(key, folder, used)
            if preferred[0] == TRAIN != split and key == "data.train" and not is_asked_for:
                warn(f"{key}: '{folder}' has only a {split} split, so that is what is read.")
        chosen.append(source)
    return tuple(chosen)


def _list_files(key: str, folder: Path, used: Sequence[Path]) -> None:
    others = sorted({*_entries(folder), *files_of(folder, ALL)} - {*used, *(path.parent for path in used)})
    read, left = (some([str(path.relative_to(folder)) for path in paths], 12) for paths in (used, others))
    say(f"{key}: reading {read} in '{folder}'" + (f", and leaving out {left}." if left else "."))


def _preferred(folder: Path, splits: dict[str, list[Path]], preferred: Sequence[str]) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    if split := next((name for name in preferred if name in splits), None):
        return split
    example = f"{folder}@{next(iter(splits))}"
    raise UserError(f"'{folder}' has the splits {', '.join(splits)}, and no {preferred[0]}. Name one, as '{example}'.")


def _splits(folder: Path) -> dict[str, list[Path]]:
    if is_saved_dataset(folder):
        return {TRAIN: [folder]}
    if (folder / "dataset_dict.json").exists():
        return {_SPLIT_OF_WORD.get(p.name, p.name): [p] for p in _entries(folder) if is_saved_dataset(p)}
    inner = [path for path in _entries(folder) if path.is_dir() and (path.name == "data" or _split_named(path))]
    files = _data_files(folder) or [file for path in inner for file in _data_files(path)]
    if not files:
        holds = some([path.name for path in _entries(folder)]) or "nothing"
        raise UserError(f"'{folder}' has no data files: it holds {holds}. Their names end in {', '.join(ENDINGS)}.")
    splits: dict[str, list[Path]] = {}
    for path in files:
        split = (path.parent != folder and _split_named(path.parent)) or _split_named(path) or TRAIN
        splits.setdefault(split, []).append(path)
    return splits


def _data_files(folder: Path) -> list[Path]:
    if is_saved_dataset(folder):
        return [folder]
    files = [p for p in _entries(folder) if not p.is_dir() and ending_of(p) in ENDINGS and not _NOT_DATA.match(p.name)]
    # Beside tables, a text file is a note, unless its name gives it a split.
    return [path for path in files if ending_of(path) != ".txt" or _split_named(path)] or files


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _split_named(path: Path) -> str | None:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower())
    splits = sorted({_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD})
    if len(splits) > 1:
        raise UserError(f"The name of '{path}' fits the splits {' and '.join(splits)}. Rename it, or list the files.")
    return splits[0] if splits else None
