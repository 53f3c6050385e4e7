"""The options of a multiple-choice row, in the forms that ARC, MMLU and their like have them."""

import string
from typing import Any


def labelled_choices(given: Any) -> dict[str, str] | None:
    """Each option's text by its label. A plain list is labelled A, B, C. None if these are not two or more texts."""
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        labels, texts = given.get("label") or _letters(len(given["text"])), given["text"]
    elif isinstance(given, dict):
        present = {label: text for label, text in given.items() if text is not None}  # Parquet pads short rows
        labels, texts = list(present), list(present.values())
    elif isinstance(given, list) and all(isinstance(each, dict) and "label" in each for each in given):
        labels, texts = [each["label"] for each in given], [each.get("text") for each in given]
    elif isinstance(given, list):
        labels, texts = _letters(len(given)), given
    else:
        return None
    are_texts = all(isinstance(text, str | int | float) and str(text).strip() for text in texts)
    if not (are_texts and isinstance(labels, list) and len(set(map(str, labels))) == len(labels) == len(texts) > 1):
        return None
    return dict(zip(map(str, labels), map(str, texts), strict=True))


def right_choice(given: Any, choices: dict[str, str], answer: Any) -> int | None:
    """The answer may be a label, an option's text or an index from 0. The row's own labels come first."""
    wanted = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
    by_label = [index for index, label in enumerate(choices) if label.casefold() == wanted.strip("().").casefold()]
    by_text = [index for index, text in enumerate(choices.values()) if text.strip() in (wanted, str(answer))]
    by_index = [int(wanted)] if wanted.isdecimal() and int(wanted) < len(choices) else []
    found = by_index + by_text if isinstance(answer, int) else by_text + by_index
    return next(iter(by_label + found if has_labels(given) else found + by_label), None)


def has_labels(given: Any) -> bool:
    return isinstance(given, dict) or isinstance(given[0], dict)


def with_choices(question: str, given: Any, answer: Any) -> str:
    """A model can only answer with a label if it is shown the options."""
    choices = labelled_choices(given)
    if not choices or all(text in question and label in question for label, text in choices.items()):
        return question
    is_a_letter = isinstance(answer, str) and answer in choices and answer not in choices.values()
    if not (has_labels(given) or is_a_letter):
        return question
    return "\n".join([question, *(f"{label}. {text}" for label, text in choices.items())])


def _letters(count: int) -> list[str]:
    return [string.ascii_uppercase[index % 26] * (index // 26 + 1) for index in range(count)]
