"""JSON files that wrap their rows in one object, as those of LMFlow and ColossalEval do."""

from collections.abc import Iterable, Iterator

from rlhf.errors import UserError
from rlhf.types import Columns

COLOSSAL = "colossal_eval"  # a column added to each row of ColossalEval, for its split, category and settings
_COLOSSAL_RESULTS = ("logits_over_choices", "loss_over_choices", "loss", "loss_sum", "token_num", "byte_num")
LMFLOW_TYPES = ("text_only", "text2text", "text_to_textlist", "text_to_scored_textlist")


def is_lmflow(document: object) -> bool:
    return isinstance(document, dict) and "type" in document and isinstance(document.get("instances"), list)


def document_rows(path: str, document: Columns) -> Iterator[object]:
    """The rows that `document` wraps. An object that wraps none is itself the file's one row."""
    if is_lmflow(document):
        if document["type"] not in LMFLOW_TYPES:
            raise UserError(
                f"'{path}' is an LMFlow file of type {document['type']!r}, not {' or '.join(LMFLOW_TYPES)}."
            )
        yield from document["instances"]
        return
    if _is_colossal(document):
        yield from _colossal_rows(path, document)
        return
    keys = [key for key, value in document.items() if _holds_rows(value)]
    if len(keys) > 1:
        raise UserError(f"'{path}' has rows under each of {', '.join(keys)}. Save each list to a separate file.")
    if keys:
        yield from document[keys[0]]  # {"data": [...]}, as many tools export
    else:
        yield document


def _colossal_rows(path: str, document: Columns) -> Iterator[Columns]:
    for split, categories in document.items():
        for category, section in categories.items():
            origin = {"split": split, "category": category, "settings": section["inference_kwargs"]}
            for sample in section["data"]:
                if not isinstance(sample, dict):
                    raise UserError(
                        f"'{path}': {split}.{category}.data holds {sample!r:.40}, but a sample must be a JSON object."
                    )
                yield sample | {COLOSSAL: origin}


def colossal_document(rows: Iterable[Columns], details: Iterable[Columns]) -> Columns:
    """Rebuild the ColossalEval file that `rows` came from, with each row's results from `details` added."""
    document: Columns = {}
    for row, detail in zip(rows, details, strict=True):
        origin = row.pop(COLOSSAL, None)
        if not origin:
            continue
        sample = row | {key: detail[key] for key in _COLOSSAL_RESULTS if key in detail}
        if "output" in detail:
            earlier = sample.get("output")
            sample["output"] = [*earlier, detail["output"]] if isinstance(earlier, list) else detail["output"]
        categories = document.setdefault(origin["split"], {})
        section = categories.setdefault(origin["category"], {"inference_kwargs": origin["settings"], "data": []})
        section["data"].append(sample)
    return document


def _holds_rows(value: object) -> bool:
    """Whether `value` is a list of objects, other than the messages of a chat."""
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) and "role" not in row for row in value)


def _is_colossal(document: Columns) -> bool:
    """Whether the document has the form {split: {category: {"inference_kwargs": {...}, "data": [...]}}}."""
    if not all(isinstance(categories, dict) for categories in document.values()):
        return False
    sections = [section for categories in document.values() for section in categories.values()]
    return bool(sections) and all(map(_is_colossal_section, sections))


def _is_colossal_section(section: object) -> bool:
    if not isinstance(section, dict):
        return False
    return isinstance(section.get("inference_kwargs"), dict) and isinstance(section.get("data"), list)
