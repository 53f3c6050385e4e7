"""Answers in other forms: units, fractions, bounds, tiny values and fragments. The cases are model-labelled."""

import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.rewards.graders import check_answer, gsm8k, gsm8k_strict, last_number, math

GRADERS = [gsm8k, last_number, math]
FORMS = [r"\boxed{@}", "#### @", "Answer: @", "The answer is @.", "<answer>@</answer>", "So we get @."]


def misgraded(graders, cases, forms=("@",)):
    """Each case is a gold answer, the responses that earn 1, and those that earn 0."""
    return [
        (grader.__name__, gold, form.replace("@", response))
        for gold, right, wrong in cases
        for response in right + wrong
        for form in forms
        for grader in graders
        if grader(form.replace("@", response), gold) != (response in right)
    ]


def test_units_are_compared_and_may_be_missing():
    cases = [
        ("5 m", ["5", "5 m", "5 meters", "5 Metres", "5m", r"5\,\mathrm{m}"], ["5 cm", "5cm", "5 m^2", "5 m/s", "6 m"]),
        (r"5 \text{ cm}", ["5", "5cm", "5 centimetres", r"$5$ cm"], [r"5\text{ m}", "5 mm", "5 inches", "5 in", "5m"]),
        ("5", ["5 cm", "5 kg", "$5", "5 apples", "5 in total", "5 km/h"], []),
        ("5 cm^2", ["5 square centimeters", "5 cm²", r"5\text{ cm}^{2}", "5 sq cm"], ["5 cm", "5 cm^3", "5 cubic cm"]),
        (
            "60 km/h",
            ["60 kph", "60 kilometers per hour", "60 km/hr", r"60 \frac{km}{h}", "60 km an hour"],
            ["60 mph", "60 km", "60 m/s"],
        ),
        ("9.8 m/s^2", [r"9.8\text{ m s}^{-2}", "9.8 meters per second squared"], ["9.8 m/s"]),
        ("2 hours", ["2 h", "2 hrs", "2 hours a day"], ["2 minutes", "2 days", "2 s"]),
        ("$5", ["5", "5 dollars", r"\$5", "$5.00", "5 USD", "$5 per hour"], ["5 cents", "€5", "5 euros", "5 kg"]),
        ("£5", ["5 pounds"], ["$5"]),
        ("20°C", ["20 degrees Celsius", r"20^\circ\text{C}", "20°", "20"], ["20°F", "20 K", "20 degrees Fahrenheit"]),
        ("3 mW", ["3 milliwatts"], ["3 MW", "3 kW"]),
        (r"4\,\mu\text{m}", ["4 µm", "4 micrometers"], ["4 m", "4 nm"]),
        ("2 L", ["2 liters", "2 l"], ["2 mL", "2 gallons"]),
        ("50%", ["50", "0.5", "50 percent", r"50\%"], ["0.5%", "50 kg"]),
    ]
    assert not misgraded(GRADERS, cases, FORMS)
    outside = [("5 m", [r"$\boxed{5}$ meters", r"\boxed{5} in all", r"\boxed{5 m} m"], [r"\boxed{5} \text{ cm}"])]
    assert not misgraded(GRADERS, outside)


def test_units_are_compared_after_any_expression():
    cases = [
        (r"2\sqrt{3} \text{ cm}", [r"\sqrt{12}", r"\sqrt{12} cm"], [r"2\sqrt{3} \text{ m}", r"2\sqrt{3} m"]),
        (r"4\pi\text{ m}^2", [r"4\pi", r"4\pi \text{ square meters}"], [r"4\pi\text{ m}^3", r"4\pi \text{ cm}^2"]),
        ("3 cm, 4 cm", ["3, 4", r"4\text{ cm}, 3\text{ cm}"], ["3 m, 4 m"]),
        ("x = 5 m", ["5", "x = 5 meters"], ["x = 5 cm", "y = 5 m"]),
        (r"2a \text{ cm}", ["2a"], [r"2a \text{ m}"]),
        ("5m", ["5 meters"], ["5 cm", "5"]),
        (r"\sqrt{4}\%", [r"2\%", "0.02", "2"], [r"0.02\%"]),
    ]
    assert not misgraded([math], cases, [r"\boxed{@}", "So we get $@$."])


def test_a_right_answer_in_another_form_is_right():
    cases = [
        (0.5, ["1/2", r"\frac{1}{2}", r"\dfrac12", "2/4", "½", "one half", "50%", ".50"], ["1/3", "1/0", "-1/2", "2"]),
        ("1/2", ["0.5", "1 / 2"], ["1", "2", "0.5000001"]),
        (-0.75, ["-3/4", r"-\frac{3}{4}", r"\frac{-3}{4}"], ["3/4"]),
        (2.5, ["2 1/2", r"2\frac{1}{2}", "2½", "5/2", "2 and a half", "two and a half"], ["1/2", "2"]),
        ("1/3", ["0.333333", "2/6"], ["0.33", "0.3"]),
        (5_000_000, ["5 million", "five million", r"5\text{ million}", r"5 \times 10^6", "$5 million"], ["5 billion"]),
        ("5 million", ["5,000,000", "5000 thousand", "5e6"], ["5"]),
        (5, ["five"], ["5 million", r"5\text{ million}", "five hundred", "twenty-five"]),
        (1205, ["one thousand two hundred and five", "1.205 thousand"], ["five"]),
        (500_000, ["half a million", "500 thousand"], []),
        (1000, ["10^3", "10^{3}"], ["2^10^3", "10^3 + 1"]),
        (36, ["3 dozen", "thirty-six"], ["3"]),
    ]
    assert not misgraded(GRADERS, cases, FORMS)
    assert not misgraded([gsm8k, last_number], [(5000, ["5k", "$5K", "$0.005M"], ["5 K"])], FORMS)
    assert [gsm8k_strict(response, 0.5) for response in ("#### 1/2", "1/2")] == [1, 0]


def test_a_check_or_a_new_question_after_the_answer_is_not_graded():
    responses = [
        "The answer is 18. Check: 9 + 9",
        "The final answer is **18**.\n\nVerification:\n18 - 9 = 9\n9 - 9 = 0",
        "Answer: 18. Let's check: 18 / 2 = 9.",
        "So the answer is $18$ (check: 27 - 9)",
        "She has 18 eggs left. To check, 18 - 9 = 9.",
        "The answer is 18. Wait, let me check: 18 - 9 = 9. Yes.",
        "The answer is 9. Wait, that is wrong. It is 18.",
        "The answer is 18, not 9.",
        "The answer is 18, since 9 + 9",
        "#### 18. Check: 9 + 9",
        "It is <b>18</b>",
        "If the answer is 9, nothing is left. So she has 18.",
        "She has 18 for the two of them.",
        "#### 18\n\nQuestion: What is 4 + 5?\nAnswer: 9",
        "A: 18\n\nQ: What is 4 + 5?\nA: 9",
        "Question: How many a day?\nAnswer: 9\nQuestion: And in two days?\nAnswer: 18",
    ]
    assert not misgraded(GRADERS, [(18, responses, []), (9, [], responses)])


def test_a_bound_or_a_guess_is_not_an_answer():
    before = [
        "at least",
        "at most",
        "up to",
        "over",
        "under",
        "no more than",
        "a minimum of",
        "minimum",
        "almost",
        "x >",
        "≥",
    ]
    after = ["or more", "or fewer", "at least", "or 19", "eggs or more", "and above"]
    bounds = [*(f"{words} 18" for words in before), *(f"18 {words}" for words in after), "18+", "17 or 18", "10 to 18"]
    bounds += [r"\text{at least } 18", r"18 \text{ or more}", r"\geq 18", "at least $18$", "at least eighteen"]
    assert not misgraded(GRADERS, [(18, ["about 18", "exactly 18"], bounds)], FORMS[:1] + FORMS[2:])
    right = ["It adds up to 18.", "It rose from 10 to 18.", "It is 18, which is at least 10.", "The minimum is 18."]
    wrong = ["9 + 9 = 18, so it is at least 18.", "It isn't 18.", "It is between 18 and 20.", "It cannot be 18."]
    assert not misgraded(GRADERS, [(18, right, wrong)])


def test_small_values_are_told_apart():
    cases = [
        (r"\frac{1}{2^{2020}}", ["2^{-2020}", r"\frac{2}{2^{2021}}"], [r"\frac{1}{2^{2021}}", "0", "0.0"]),
        ("1/100!", [r"\frac{101}{101!}"], ["1/102!"]),
        (r"1 + 2^{-200}", [r"2^{-200} + 1"], [r"1 + 2^{-201}", "1"]),
        (r"\frac{x}{2^{200}}", [r"2^{-200} x"], [r"\frac{x}{2^{201}}"]),
        (r"e^{-1000}", [r"\frac{1}{e^{1000}}"], [r"e^{-1001}"]),
        (r"x = 3^{-99}", [r"\frac{1}{3^{99}}"], [r"x = 3^{-98}", r"3^{-98}"]),
        (r"(2^{-99}, 2^{-98})", [r"(2^{-99}, 4^{-49})"], [r"(2^{-99}, 2^{-97})"]),
        (r"\{1, 3^{-99}\}", [r"3^{-99}, 1"], [r"1, 3^{-98}"]),
        (r"\begin{pmatrix} 1 \\ 2^{-99} \end{pmatrix}", [], [r"\begin{pmatrix} 1 \\ 2^{-98} \end{pmatrix}"]),
        (r"y + x = 2^{-99}", [r"x + y = 2^{-99}"], [r"x + y = 2^{-98}"]),
        (r"1.5 \times 10^{-400}", [r"15 \cdot 10^{-401}"], [r"1.6 \times 10^{-400}"]),
    ]
    assert not misgraded([math], cases, [r"\boxed{@}"])


def test_a_fragment_is_never_graded():
    cases = [
        (r"1, 2, \ldots, m", [r"1,2,\dots,m", "1, 2, ..., m"], [r"1, 3, 5, \ldots, 2m-1", "1", "1, 2, m", "m"]),
        (r"1 + 2 + \cdots + n", [r"1+2+\dots+n"], [r"1 + 2 + \cdots + 2n", "3"]),
        ("1", [], [r"1, 2, \ldots", r"1 \oplus 2", r"2 \star 1", "1 xy", r"1 +* \frac{1}{1}"]),
        (r"\frac{1}{2} \oplus x", [r"\frac{1}{2}\oplus x"], [r"\frac{1}{2}", r"\frac{1}{2} \oplus y"]),
    ]
    assert not misgraded([math], cases, [r"\boxed{@}", "The answer is $@$.", "So we get $@$."])


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        (r"(x+1)^2", r"\boxed{x^2+2x+1}"),
        (r"y = 2x + 1", r"\boxed{2x - y + 1 = 0}"),
        (r"1 < x < 2", r"\boxed{(1, 2)}"),
        (r"(-\infty, 0) \cup [1, \infty)", r"\boxed{[1,\infty) \cup (-\infty,0)}"),
        (r"1 \pm \sqrt{2}", r"\boxed{1+\sqrt2, 1-\sqrt2}"),
        (r"\frac{\sqrt2}{2}", r"\boxed{0.707107}"),
        (r"3 + 4i", r"\boxed{4i + 3}"),
        ("1", r"\boxed{\sin^2 x + \cos^2 x}"),
        ("2 m", r"\boxed{m + m}"),
        ("65536", r"\boxed{2^{2^{2^{2}}}}"),
        ("120", r"\boxed{5!}"),
        ("2^{10}", "So there are 1024 ways."),
        (r"2\sqrt3", r"So the side is \sqrt{12} cm."),
        ("2x+2", "The answer is $2 (x+1)$."),
        ("2, 3", "The roots are $3$ and $2$."),
        ("18", "So 18 is the value of $x$."),
        (r"\frac{\pi}{2}", r"<answer>It is $\pi/2$ radians</answer>"),
        (r"\text{(C)}", r"\boxed{C}"),
        ("Evelyn", r"\boxed{\text{Evelyn}}"),
        (r"10,\!080", r"\boxed{10080}"),
    ],
)
def test_equal_expressions_are_equal(gold, response):
    check_answer(math, gold)
    assert math(response, gold) == 1


def test_a_placeholder_is_refused_as_a_gold_answer():
    for gold in ("TODO", "todo: fill in", "TBD", "FIXME", "?", "???", "-", "...", "N/A", "None", "unknown", "<answer>"):
        with pytest.raises(UserError, match="placeholder"):
            check_answer(math, gold)
    with pytest.raises(UserError, match="marks no final answer"):
        check_answer(math, "We add the two numbers. That gives 5 in all.")
    check_answer(math, r"\text{None}")
    assert math(r"\boxed{\text{none}}", r"\text{None}") == 1


HOSTILE = [
    *(r"\sqrt{99999^{9999}+1}", "x^" * 300 + "x", r"\sum_{k=1}^{n}k!", r"2^{\sum_{k=1}^{n}k!}"),
    *(r"9^{9^{9^{9}}}", r"10^{10^{10}}", r"(10^{10})!", r"99999999!", r"((9!)!)!", r"2^{99!}", r"(x+1)^{999999999}"),
    *(r"\binom{10^{9}}{10^{8}}", r"\sum_{k=1}^{10^{9}} \frac{1}{k}", r"[1, 9^{9^{9^9}}]", r"e^{e^{e^{e^{9}}}}"),
    *("(" * 400 + "1" + ")" * 400, r"\frac{1}{" * 150 + "2" + "}" * 150, "1+" * 200 + "1", "1e999999999"),
]


@pytest.mark.parametrize("expression", HOSTILE, ids=range(len(HOSTILE)))
def test_a_huge_expression_is_graded_quickly(expression):
    began = time.process_time()
    assert [grader(rf"\boxed{{{expression}}}", 7) for grader in GRADERS] == [0, 0, 0]
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    "piece", ["$", r"\(", "1 or ", "one ", "not 1 ", "the answer is ", "1 m ", "Check: ", "{", " "]
)
def test_a_long_text_is_graded_quickly(piece):
    began = time.process_time()
    assert [grader(piece * 5000, 7) for grader in GRADERS] == [0, 0, 0]
    assert time.process_time() - began < 5


UNITS = [["m", "meters"], ["cm", "centimetres"], ["kg", "kilograms"], ["h", "hours"], ["ft^2", "square feet"]]
SPELLED_UNIT = st.sampled_from([(names[0], name) for names in UNITS for name in names])


@given(st.integers(1, 10**6), SPELLED_UNIT, SPELLED_UNIT, st.sampled_from(FORMS))
def test_two_spellings_agree_only_if_they_name_one_unit(value, first, second, form):
    for grader in GRADERS:
        assert grader(form.replace("@", f"{value} {first[1]}"), f"{value} {second[1]}") == (first[0] == second[0])


@given(st.fractions(-99, 99, max_denominator=99), st.integers(1, 9), st.sampled_from(FORMS), st.booleans())
def test_a_fraction_is_graded_by_its_value(gold, factor, form, is_right):
    value = gold + Fraction(not is_right, 10**9)
    response = form.replace("@", f"{value.numerator * factor}/{value.denominator * factor}")
    for grader in GRADERS:
        assert grader(response, str(gold)) == is_right


@given(st.integers(2, 9), st.integers(20, 3000), st.integers(-1, 1))
def test_powers_are_equal_only_if_their_exponents_are(base, exponent, change):
    assert math(rf"\boxed{{{base}^{{-{exponent + change}}}}}", rf"\frac{{1}}{{{base}^{{{exponent}}}}}") == (not change)


PIECES = r"0 1 2.5 - / ^ ! ( ) [ ] { } $ = < , x m cm % ½ ٣ half million \frac \sqrt \infty \ldots \pm \cup \text{"


@given(st.lists(st.sampled_from([*PIECES.split(), " ", " or "]), max_size=7).map("".join), st.sampled_from(FORMS))
def test_any_text_gets_a_score(text, form):
    response = form.replace("@", text)
    assert {grader(response, "5 m") for grader in GRADERS} | {math(response, "x = 1/3")} <= {0, 1}
