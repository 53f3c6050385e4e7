"""The final answer of a response, and gold answers as people store them."""

from decimal import Decimal

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.rewards import graders
from rlhf.rewards.graders import by_source, check_answer, exact, gsm8k, gsm8k_strict, last_number, math

NUMBER_GRADERS = [gsm8k, last_number]
STEPS = "#### Step 1\nAdd 30.\n#### Step 2\nAdd 7.\n"

# A response, the gold answers that it earns 1 for, and some that it must not.
NUMBERS = [
    *((text, [1200], [1, 200]) for text in ("$1,200.00", "It is 1200.", "1100+100=1200", "**1,200** apples", "1200!")),
    *((rf"\boxed{{{t}}}", [1200], [1, 200]) for t in (r"1,\!200", r"1\,200", "1{,}200", "1 200", r"\$1,200", "1.2e3")),
    *((f"so {t}", [18], [2, 3]) for t in ("18 m^2", "18m²", r"$18 \text{ cm}^3$", "$18/hour", "18%", "$18 a day")),
    *((rf"\boxed{{{t}}}", [18], [2]) for t in ("18 m^2", r"18\text{ km}^2", r"18^\circ", "x = 18", r"\textbf{18}")),
    *((f"#### {t}", [18], [9]) for t in ("**18**", "$18.", "18 dollars", "9 + 9 = 18", "**$18**", "\n18")),
    *((text, [-3], [3]) for text in ("so -3", r"\boxed{-\$3}", r"\boxed{\$-3}", r"\boxed{- 3}", "#### \u22123")),
    *(
        (form.replace("@", value), [], [3, 8, 2, 10, 4])
        for value in (r"\frac{3}{8}", "3/8", r"3\sqrt{2}", "3^{10}", "3^2", r"3\pi", "3x", "3 million", "3k", "3:10")
        for form in (r"\boxed{@}", "#### @", "It is @.", "Answer: @", "<answer>@</answer>")
    ),
    *(
        (form.replace("@", value), [], [3, 4])
        for value in ("3, 4", "3 or 4", "(3, 4)", "3-4", "3,4", r"\pm 3", "x = 3, y = 4", "3 hours 4 minutes")
        for form in (r"\boxed{@}", "#### @", "Answer: @")
    ),
    *(
        (rf"\boxed{{{t}}}", [], [3])
        for t in ("3!", "x > 3", r"x \le 3", r"\text{not } 3", r"\sqrt3", r"0.\overline{3}")
    ),
    (STEPS + r"\boxed{37}", [37], [2, 1]),
    (r"#### Step 1 ... #### Step 2 ... \boxed{37}", [37], [2, 1]),
    (STEPS + "That makes 37.\n#### Step 3", [37], [3]),
    ("#### 2. Money", [], [2]),
    ("#### 2 Money\nShe has 37.", [37], [2]),
    (r"\boxed{8}. No, it is \boxed{9}", [9], [8]),
    ("#### 8\nNo: \\boxed{9}", [9], [8]),
    ("\\boxed{8}\n**Final Answer:** 9", [9], [8]),
    (r"<think>\boxed{8}</think>It is 9.", [9], [8]),
    (r"\boxed{8}</think>It is 9.", [9], [8]),
    (r"[THINK]#### 8[/THINK]9", [9], [8]),
    (r"<think>It is \boxed{8}", [], [8]),
    (r"<think>8</think>", [], [8]),
    (r"It is \boxed{18", [], [18]),
    (r"It is 18, which goes in \boxed{}.", [18], []),
    ("Answer: 16 - 3 = 13 eggs\nSo she makes 26.", [26], [13]),
    ("Answer: 2 boxes have nine each, so 18", [18], [2]),
    ("<answer>Both have 9, so there are 18 in all</answer>", [18], [9]),
    ("Steps:\n- 18", [18], [-18]),
    ("about .5", [0.5, "0.50"], [5]),
    ("no number", [], [0]),
    ("", [], [0]),
]


@pytest.mark.parametrize("grader", NUMBER_GRADERS)
def test_the_whole_final_answer_is_compared(grader):
    wrong = [
        (response, gold)
        for response, right, others in NUMBERS
        for gold in (*right, *others)
        if grader(response, gold) != (gold in right)
    ]
    assert not wrong


def test_a_marked_answer_may_be_followed_by_a_remark():
    for response in ("#### 5 after 3 tries", r"\boxed{5} after 3 tries", "#### 5 (2 + 3)", "Answer: 5\nIt took 3."):
        assert (gsm8k(response, 5), gsm8k(response, 3)) == (1, 0)
    assert last_number(r"\boxed{5} after 3 tries", 3) == 1


def test_the_strict_grader_needs_its_marker():
    right = ["#### 18", "#### **18**", "####$18.00 ok", STEPS + "#### 18", "#### 18\n\\boxed{18}"]
    wrong = ["18", r"\boxed{18}", "#### about 18", "#### 18. Money", "#### 18/5", "#### 18\nNo, \\boxed{9}"]
    assert [gsm8k_strict(response, 18) for response in right + wrong] == [1] * len(right) + [0] * len(wrong)


MATH = [
    (r"\frac{1}{2}", [r"so \boxed{0.5}", "It is $1/2$.", r"#### \frac12", "Answer: $1/2$"], [r"\boxed{2}", ""]),
    (5, [r"\fbox{5}", r"\boxed{5 \text{ cm}}", r"\boxed{\frac{10}{2}}", "<answer>5</answer>"], [r"\boxed{5!}"]),
    (1e-05, [r"\boxed{0.00001}", r"\boxed{10^{-5}}", r"\boxed{1e-5}"], [r"\boxed{0}", r"\boxed{0.0000104}"]),
    ("1e-05", [r"\boxed{0.00001}", r"\boxed{1 \times 10^{-5}}"], [r"\boxed{e - 5}"]),
    (9, [r"\boxed{8}. No, it is \boxed{9}", r"<think>\boxed{8}</think>It is 9."], [r"<think>\boxed{9}", r"\boxed{9"]),
    (
        3,
        [],
        [r"\boxed{\frac{3}{8}}", r"\boxed{3\sqrt{2}}", r"\boxed{3, 4}", r"\boxed{-\$3}", "#### 3/8", r"\boxed{3x}"],
    ),
    (1200, [r"\boxed{1,\!200}", r"\boxed{1\,200}"], [r"\boxed{200}"]),
    (["4,6"], [r"\boxed{4,6}", r"\boxed{6, 4}", r"\boxed{4} and \boxed{6}"], [r"\boxed{4}", r"\boxed{46}"]),
    (["$x+1$", "2"], [r"\boxed{1+x}", r"\boxed{2}"], [r"\boxed{x}"]),
    (r"Halve it: \boxed{\frac{\pi}{2}}.", [r"\boxed{\pi/2}"], [r"\boxed{\pi}"]),
    ("√2", [r"\boxed{\sqrt{2}}"], [r"\boxed{2}"]),
    (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
]


def test_math_verify_is_given_the_final_answer_alone():
    wrong = [
        (gold, response)
        for gold, right, others in MATH
        for response in right + others
        if math(response, gold) != (response in right)
    ]
    assert not wrong


def test_dapo_rows_go_by_their_answer_line():
    right = ["\\boxed{8}\nAnswer: 9", "Answer: 8\nanswer : $9$.", r"**Answer:** \boxed{9}", "Answer: 9\n\\boxed{8}"]
    wrong = ["\\boxed{9}\nAnswer: 8", r"\boxed{9}", "<think>Answer: 9</think>I give up.", "Answer: 9/2"]
    scores = [by_source(response, "9", "math_dapo", {}) for response in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("grader", "gold", "right", "wrong"),
    [
        (exact, ["Lisbon", "Lisboa"], ["Lisboa", " Lisbon\n", "<think>Porto</think>Lisbon"], ["Porto", "lisbon"]),
        (exact, 18.0, ["18", "18.0"], ["180", "It is 18"]),
        (exact, "18.0", ["18", "18.0"], ["1"]),
        (exact, Decimal("1200.00"), ["1200"], ["12"]),
        (exact, "007", ["007"], ["7"]),
        (exact, True, ["true", "True"], ["1"]),
        (gsm8k, [4, "six: 6"], ["4", "6"], ["5"]),
        (gsm8k, 0.10000000149011612, ["0.1"], ["0.10000001"]),
        (gsm8k, 0.1 + 0.2, ["0.3"], ["0.31"]),
        *((gsm8k, gold, ["1200"], ["200"]) for gold in ("$1,200.00", "1\u202f200", "'1200", "1.20E+03", "1200 kg")),
        (gsm8k, "1 - 4 = <<1-4=-3>>-3\n#### -3", ["-3"], ["3"]),
    ],
)
def test_odd_gold(grader, gold, right, wrong):
    check_answer(grader, gold)
    assert [grader(response, gold) for response in right + wrong] == [1] * len(right) + [0] * len(wrong)


NO_ANSWER = [None, " ", [], ["a", None], float("nan"), float("inf"), "#DIV/0!", "#N/A", "#VALUE!", {"text": "1"}]
NO_NUMBER = ["many", "1/0", "at least 5", "√2", "4,6", "3x", "5-Jan", "Jan-05", "(5)", "<5", "1.23457E+11", "2^3", True]


@pytest.mark.parametrize(
    ("grader", "answers"),
    [(exact, NO_ANSWER), (math, [*NO_ANSWER, "nan", r"\frac{1}{"]), (gsm8k, NO_ANSWER + NO_NUMBER)],
)
def test_bad_gold_is_refused(grader, answers):
    for answer in answers:
        with pytest.raises(UserError, match="the answer"):
            check_answer(grader, answer)


VALUES = st.integers(-(10**7), 10**7)
EARLIER_TEXT = st.lists(
    st.sampled_from([r"\boxed{@}", "#### @", "#### Step @", "Answer: @", "<think>@</think>", "@ + 1", "{", "$", "**"]),
    max_size=5,
).flatmap(lambda parts: VALUES.map(lambda value: "\n".join(parts).replace("@", str(value))))
MARKED = st.sampled_from([r"So \boxed{@}.", r"\fbox{@}", "#### @", "#### **@**", "Answer: @", "<answer>@</answer>"])
SPELLED = st.sampled_from(["{}", "{:,}", "{}.00", "{} apples"])
CHANGED = st.sampled_from(
    ["@/7", r"\frac{@}{7}", r"@\sqrt{2}", "@^{2}", "@, 7", "@.5", "@0", "1@", "@ million", "@ + 1"]
)


@given(EARLIER_TEXT, st.text(), MARKED, SPELLED, VALUES, st.booleans())
def test_text_before_the_final_answer_never_changes_a_score(earlier, noise, form, spelling, value, is_right):
    final, gold = form.replace("@", spelling.format(value)), value + (not is_right)
    response = f"{noise}\n{earlier}\n{final}"
    for grader in (gsm8k, last_number, math):
        assert grader(response, gold) == grader(final, gold) == is_right
    assert gsm8k_strict(f"{response}\n#### {value}", gold) == is_right


@given(MARKED, CHANGED, st.integers(2, 10**6))
def test_a_different_value_never_scores_1(form, change, value):
    assume(value != 7)
    response = form.replace("@", change.replace("@", str(value)))
    for grader in (gsm8k, gsm8k_strict, last_number, math):
        assert grader(response, value) == 0


@pytest.mark.parametrize("piece", ["1,", "9", "#", "#### ", r"\boxed{", r"\boxed{}", "answer: ", "=", "1.", " ", "a"])
def test_a_long_repetitive_response_is_graded(piece):
    for grader in (gsm8k, gsm8k_strict, last_number):
        assert grader(piece * 30_000, 7) == 0


@pytest.mark.parametrize(
    ("response", "gold", "score"),
    [
        (r"\boxed{6.6\times10^{-34}}", r"1.6\times10^{-19}", 0),
        (r"\boxed{1.6\cdot10^{-19}}", r"1.6\times10^{-19}", 1),
        (r"\boxed{0.000002}", r"2.4\times10^{-6}", 0),
        (r"\boxed{0.0000024}", r"2.4\times10^{-6}", 1),
        (r"\boxed{0.0000001}", r"\frac{1}{5000000}", 0),
        (r"\boxed{x = 0.0000001}", r"\frac{1}{5000000}", 0),
        (r"\boxed{(1, 0.0000001)}", "(1, 0.0000002)", 0),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{\sqrt2\sqrt2 - 2}", "0", 1),
        (r"\boxed{2}", "2ab", 0),
        (r"\boxed{2ba}", "2ab", 1),
        (r"\boxed{2ab}", "2", 0),
        (r"\boxed{2m}", "2", 0),
        (r"\boxed{5t}", "5s", 0),
        (r"\boxed{5cm}", "5", 1),
        (r"\boxed{\frac12 \text{ cm}}", "0.5", 1),
        (r"\boxed{30^\circ}", "30", 1),
        (r"\boxed{30}", r"30^\circ", 1),
        (r"\boxed{\$1.50}", r"\frac32", 1),
        ("Answer: B", "B", 1),
        ("Answer: (C)", "B", 0),
        ("Answer: sqrt(2)", r"\sqrt2", 1),
    ],
)
def test_math_keeps_small_numbers_and_variables_apart(response, gold, score):
    assert graders.math(response, gold) == score


@pytest.mark.parametrize("grader", ["gsm8k", "last_number", "math"])
@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("Answer: not 18", None, 18),
        ("Answer: more than 18", None, 18),
        ("Answer: between 10 and 12", None, 12),
        ("It is 18, not 20.", 18, 20),
        ("Answer: 5 below zero", -5, 5),
        ("Answer: negative 5", -5, 5),
        ("The temperature is minus 5 degrees.", -5, 5),
        ("It falls to \u22125 degrees.", -5, 5),
        ("Answer: 20. Wait, no, it is 18.", 18, 20),
        ("Answer: 18!", 18, 17),
        ("Answer:\n- 18 apples", 18, -18),
    ],
)
def test_words_that_deny_a_number_or_give_its_sign(grader, response, right, wrong):
    assert graders.GRADERS[grader](response, wrong) == 0
    assert right is None or graders.GRADERS[grader](response, right) == 1


@pytest.mark.parametrize("remark", ["Confidence in answer: 95%", "Common wrong answer: 95"])
def test_a_line_about_an_answer_is_not_one(remark):
    assert [graders.gsm8k(f"Correct answer: 18\n{remark}", gold) for gold in (18, 95)] == [1, 0]
