"""Reading the unit after a value, so that all spellings of a unit agree and different units do not.

Units are named and never converted. A word that is not listed here, such as "apples", is not a unit.
"""

import re
from collections import Counter

Unit = frozenset[tuple[str, int]]  # each symbol with its power: m/s is {("m", 1), ("s", -1)}
NO_UNIT: Unit = frozenset()
PERCENT: Unit = frozenset({("%", 1)})

# In each table, a symbol is followed by its other spellings, and a comma ends its entry.
_PREFIXES = "n nano, µ micro, m milli, c centi, d deci, h hecto, k kilo, M mega, G giga, T tera"
_METRIC = (
    "m meter metre, g gram gramme, s second, L liter litre, N newton, J joule, W watt, Pa pascal, Hz hertz, V volt, "
    "A ampere amp, Ω ohm, mol mole, B byte, bit bit, cal calorie, eV electronvolt, C coulomb, F farad, bar bar"
)
_CURRENCIES = "$ \uff04 dollar usd buck, € euro eur, £ gbp, ¥ yen yuan jpy, ₹ rupee inr, ¢ cent penny pennies pence"
_OTHERS = (
    "in inch inches, ft foot feet, yd yard, mi mile, AU, ly lightyear, µm micron um, acre acre, ha hectare, "
    "lb lb pound, oz oz ounce, ton ton tonne, kg kg kilo, g gm, L l, gal gallon, qt quart, pt pint, cup cup, "
    "tbsp tablespoon, tsp teaspoon, floz fluidounce, s sec, min min minute, h hr hour, day day, week week wk, "
    "month month, year year yr, decade decade, century century centuries, am, pm, ° degree deg, rad radian, "
    "C celsius centigrade, F fahrenheit, K kelvin, atm atmosphere, psi, mmHg, hp horsepower, dB decibel, knot knot, "
    "% percent pct percentage"
)
_COMPOUNDS = {
    "mph": {"mi": 1, "h": -1},
    "kph": {"km": 1, "h": -1},
    "kmph": {"km": 1, "h": -1},
    "kmh": {"km": 1, "h": -1},
    "mpg": {"mi": 1, "gal": -1},
    "kwh": {"kW": 1, "h": 1},
    "cc": {"cm": 3},
    "sqft": {"ft": 2},
}
_POWERS: dict[str | None, int] = {None: 1, "⁻¹": -1, "⁻²": -2, "⁻³": -3}
_POWERS.update(dict.fromkeys(("square", "sq", "squared", "²"), 2))
_POWERS.update(dict.fromkeys(("cubic", "cu", "cubed", "³"), 3))
_GAP = r"[ {}]{0,6}"
_FACTOR = re.compile(
    rf"{_GAP}(?:(?P<per>/|per\b(?! cent\b)|an?(?= (?:hour|minute|second)\b))|[-·*])?{_GAP}"
    rf"(?:(?P<before>square|sq|cubic|cu)\b\.?{_GAP})?"
    r"(?P<name>per cent\b|light[- ]years?\b"
    r"|[ap]\.m\b\.?|fl(?:uid|\.)? o(?:z|unces?)\b|[°%€£¥₹¢]|[a-zA-ZµΩ]+(?![a-zA-Z']))"
    rf"(?:{_GAP}(?P<after>⁻[¹²³]|[²³]|squared|cubed))?"
)
_WORD_FOLLOWS = re.compile(r" +(?!per\b)[a-zA-Z\d]")
_TEMPERATURES = {"C", "F", "K"}


def _entries(table: str) -> list[list[str]]:
    return [entry.split() for entry in table.split(", ")]


def _spellings() -> tuple[dict[str, str], dict[str, str]]:
    """The symbols as they are written, where mW is not MW, and the names, in lower case and with their plurals."""
    entries = _entries(f"{_METRIC}, {_CURRENCIES}, {_OTHERS}")
    for prefix, prefix_name in _entries(_PREFIXES):
        entries += [[prefix + unit, *(prefix_name + name for name in names)] for unit, *names in _entries(_METRIC)]
    symbols = {symbol: symbol for symbol, *_ in entries}
    names = {name + plural: symbol for symbol, *spellings in entries for name in spellings for plural in ("", "s")}
    in_lower_case = Counter(symbol.lower() for symbol in symbols)
    names |= {symbol.lower(): symbol for symbol in symbols if len(symbol) > 1 and in_lower_case[symbol.lower()] == 1}
    names |= {"ml": "mL", "kb": "kB", "mb": "MB", "cms": "cm", "kms": "km"}
    return symbols, names


_SYMBOLS, _NAMES = _spellings()
_MONEY = {symbol for symbol, *_ in _entries(_CURRENCIES)}


def read_unit(text: str, start: int = 0, currency: str = "") -> tuple[Unit, int]:
    """The unit that begins at `start` in plainly spelled text, and where it ends. `currency` preceded the value."""
    powers: Counter[str] = Counter()
    sign, end = 1, start
    while (factor := _FACTOR.match(text, end)) and len(powers) < 6:
        name = re.sub(r"[- .]", "", factor["name"])
        symbol = _SYMBOLS.get(name) or _NAMES.get(name.lower())
        parts = {symbol: 1} if symbol else _COMPOUNDS.get(name.lower())
        is_english = name.lower() in ("in", "a") and _WORD_FOLLOWS.match(text, factor.end())  # "18 in all"
        is_rate_of_a_count = factor["per"] and not powers and not currency  # "18 per day"
        if not parts or is_english or is_rate_of_a_count:
            break
        if factor["per"]:
            sign = -1
        for part, power in parts.items():
            powers[part] += sign * power * _POWERS[factor["before"]] * _POWERS[factor["after"]]
        end = factor.end()
    if _TEMPERATURES & set(powers):
        del powers["°"]
    if currency and all(power < 0 for power in powers.values()):
        powers[_NAMES.get(currency, currency)] = 1
    return frozenset(powers.items()), end


def units_agree(first: Unit, second: Unit) -> bool:
    """Whether the units are the same, or one is missing. "$18" may leave out "an hour", and "5°" its scale."""
    if not first or not second:
        return True
    return any(other in _meanings(unit) for unit, other in [(first, second), (second, first)])


def _meanings(unit: Unit) -> list[Unit]:
    """The unit, and the vaguer ways in which it may be written."""
    meanings = [unit, frozenset(factor for factor in unit if factor[0] in _MONEY)]
    meanings.append(frozenset(("°" if symbol in _TEMPERATURES else symbol, power) for symbol, power in unit))
    meanings.append(frozenset(("lb" if symbol == "£" else symbol, power) for symbol, power in unit))  # "5 pounds"
    return meanings
