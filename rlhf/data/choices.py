"""The options of a multiple-choice row, in the forms in which ARC, MMLU and similar data sets store them.

`cell` is the value of the row's `choices` column, as the file has it.
"""

import string


def labelled_choices(cell: object) -> dict[str, str] | None:
    """Each option's text by its label, or None unless there are two or more options with distinct labels.

    A plain list is labelled A, B, C and so on.
    """
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        texts = cell["text"]
        labels = cell.get("label") or _letters(len(texts))
    elif isinstance(cell, dict):
        present = {label: text for label, text in cell.items() if text is not None}  # Parquet pads short rows
        labels, texts = list(present), list(present.values())
    elif isinstance(cell, list) and all(isinstance(option, dict) and "label" in option for option in cell):
        labels = [option["label"] for option in cell]
        texts = [option.get("text") for option in cell]
    elif isinstance(cell, list):
        labels, texts = _letters(len(cell)), cell
    else:
        return None
    if len(texts) < 2 or not all(isinstance(text, str | int | float) and str(text).strip() for text in texts):
        return None
    if not isinstance(labels, list) or len(labels) != len(texts):
        return None
    choices = {str(label): str(text) for label, text in zip(labels, texts, strict=True)}
    has_repeated_label = len(choices) < len(labels)
    return None if has_repeated_label else choices


def right_choice(cell: object, choices: dict[str, str], answer: object) -> int | None:
    """The index of the option that `answer` names, by its label, by its text or by its index from 0."""
    wanted = str(answer).strip()
    if isinstance(answer, float) and answer.is_integer():
        wanted = str(int(answer))
    by_label = [index for index, label in enumerate(choices) if label.casefold() == wanted.strip("().").casefold()]
    by_text = [index for index, text in enumerate(choices.values()) if text.strip() in (wanted, str(answer))]
    by_index = [int(wanted)] if wanted.isdecimal() and int(wanted) < len(choices) else []
    candidates = by_index + by_text if isinstance(answer, int) else by_text + by_index
    # Labels that the row gives come first, and letters that were only added to a plain list come last.
    candidates = by_label + candidates if has_labels(cell) else candidates + by_label
    return candidates[0] if candidates else None


def has_labels(cell: object) -> bool:
    """Whether the row labels its options, as opposed to giving a plain list of texts."""
    if isinstance(cell, list):
        return isinstance(cell[0], dict)
    return isinstance(cell, dict)


def with_choices(question: str, cell: object, answer: object) -> str:
    """The question followed by its options, if the model needs to see them in order to answer with a label."""
    choices = labelled_choices(cell)
    if not choices:
        return question
    are_shown_already = all(text in question and label in question for label, text in choices.items())
    answer_is_a_label = isinstance(answer, str) and answer in choices and answer not in choices.values()
    if are_shown_already or not (has_labels(cell) or answer_is_a_label):
        return question
    return "\n".join([question, *(f"{label}. {text}" for label, text in choices.items())])


def _letters(count: int) -> list[str]:
    """A to Z, then AA, BB and so on."""
    return [string.ascii_uppercase[index % 26] * (index // 26 + 1) for index in range(count)]
