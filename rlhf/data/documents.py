"""Files that are one JSON object around their rows: LMFlow's and ColossalEval's."""

from collections.abc import Iterable, Iterator
from typing import Any

from rlhf.errors import UserError

COLOSSAL = "colossal_eval"  # the column that holds what such a file says around a row
_COLOSSAL_RESULTS = ("logits_over_choices", "loss_over_choices", "loss", "loss_sum", "token_num", "byte_num")
LMFLOW_TYPES = ("text_only", "text2text", "text_to_textlist", "text_to_scored_textlist")


def is_lmflow(document: Any) -> bool:
    return isinstance(document, dict) and "type" in document and isinstance(document.get("instances"), list)


def document_rows(name: str, document: dict[str, Any]) -> Iterator[Any]:
    if is_lmflow(document):
        if document["type"] not in LMFLOW_TYPES:
            raise UserError(
                f"'{name}' is an LMFlow file of type {document['type']!r}, not {' or '.join(LMFLOW_TYPES)}."
            )
        yield from document["instances"]
    elif _is_colossal(document):
        for split, categories in document.items():
            for category, part in categories.items():
                around = {"split": split, "category": category, "settings": part["inference_kwargs"]}
                for sample in part["data"]:
                    if not isinstance(sample, dict):
                        raise UserError(
                            f"'{name}': {split}.{category}.data holds {sample!r:.40}, which is not a sample."
                        )
                    yield sample | {COLOSSAL: around}
    elif len(lists := [key for key, value in document.items() if _holds_rows(value)]) == 1:
        yield from document[lists[0]]  # {"data": [...]}, as many tools export
    elif lists:
        raise UserError(f"'{name}' has rows under each of {', '.join(lists)}. Save one list to a file of its own.")
    else:
        yield document


def colossal_document(rows: Iterable[dict[str, Any]], details: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The file that `rows` came from, with each one's results."""
    document: dict[str, Any] = {}
    for row, detail in zip(rows, details, strict=True):
        if around := row.pop(COLOSSAL, None):
            sample = row | {key: detail[key] for key in _COLOSSAL_RESULTS if key in detail}
            if "output" in detail:
                earlier = sample.get("output")
                sample["output"] = [*earlier, detail["output"]] if isinstance(earlier, list) else detail["output"]
            empty = {"inference_kwargs": around["settings"], "data": []}
            document.setdefault(around["split"], {}).setdefault(around["category"], empty)["data"].append(sample)
    return document


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) and "role" not in row for row in value)


def _is_colossal(document: dict[str, Any]) -> bool:
    parts = [part for split in document.values() for part in (split.values() if isinstance(split, dict) else [None])]
    return bool(parts) and all(
        isinstance(p, dict) and isinstance(p.get("inference_kwargs"), dict) and isinstance(p.get("data"), list)
        for p in parts
    )
