"""Rewriting numbers that are spelled in English words, such as "forty-two", as digits."""

import re

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
DENOMINATORS = {"half": 2, "halves": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}

_DIGIT = "|".join(_BELOW_TWENTY.split()[1:10])
_BELOW_HUNDRED = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{_DIGIT}))?|{_BELOW_TWENTY.replace(' ', '|')})\b"
_SCALE = rf"(?:{'|'.join(SCALES)})\b"
IN_WORDS = (
    rf"\b(?P<whole>(?:{_BELOW_HUNDRED}|a(?= (?:{_SCALE}|half\b)))"
    rf"(?: {_SCALE}(?:,?(?: and)? {_BELOW_HUNDRED})?){{0,8}})(?:[- ](?P<part>{'|'.join(DENOMINATORS)})s?\b)?"
)
# "No one", "one of them", "twenty-first" and "and a half" are not numbers of their own.
_NUMBER_OR_IDIOM = re.compile(
    rf"(?i)\b(?:(?:no|any|each|every|the|this|that|which) one|one (?:of|can|could|must|might|should)|and a half)\b"
    rf"|{IN_WORDS}(?P<hyphen>-(?=[a-z]))?"
)
_HALF_OF_A_SCALE = re.compile(rf"(?i)\bhalf a(?= {_SCALE})")
_HALF = re.compile(r"(?i)(?:^|(?<=\bis )|(?<=: ))half(?=\W*\Z)")


def in_digits(text: str) -> str:
    """The text with "two hundred and five" as 205, and "three quarters" as 3/4."""
    return _HALF.sub("1/2", _NUMBER_OR_IDIOM.sub(_digits, _HALF_OF_A_SCALE.sub("1/2", text)))


def _digits(number: re.Match[str]) -> str:
    if not number["whole"] or number["hyphen"]:
        return number[0]
    total = group = 0
    for word in re.findall(r"[a-z]+", number["whole"].lower()):
        if SCALES.get(word, 0) >= 1000:
            total, group = total + group * SCALES[word], 0
        elif word in SCALES:
            group *= SCALES[word]
        else:
            group += 1 if word == "a" else _VALUES.get(word, 0)
    return f"{total + group}/{DENOMINATORS[number['part'].lower()]}" if number["part"] else str(total + group)
