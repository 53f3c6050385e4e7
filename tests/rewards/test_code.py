"""reward.fn=code and the python tool, in the real sandbox."""

import os
import socket
import time

import psutil
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import json_call, played

from rlhf import UserError, load_config
from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.jobs.score import score
from rlhf.rewards.code_tests import program_of
from rlhf.rewards.combined import Rewards
from rlhf.sandbox import bubblewrap
from rlhf.sandbox.inside.wire import Wire
from rlhf.types import Group, Prompt, Sample, Trajectory

ADD = {"tests": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}
RIGHT = "def add(a, b): return a + b"
STARTER = 'def twice(x):\n    return 2 * x\n\n\ndef half(x):\n    """Undoes twice."""\n'
HUMANEVAL = {"entry_point": "half", "test": "def check(candidate):\n    assert twice(candidate(8)) == 8\n"}
SUM_OF_INPUT = {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]}


def graded(responses, columns, content="Write it.", **keys):
    rewards = Rewards([RewardConfig(fn="code", **keys)])
    rewards.check_answers([Row("row", content, columns, None)])
    samples = [Sample(Trajectory([], [], [], [], "eos"), index, text) for index, text in enumerate(responses)]
    try:
        return rewards.score([Group(Prompt("row", content, content, [], columns), samples)])[0].samples
    finally:
        rewards.close()


def rewards_of(*args, **keys):
    return [sample.reward for sample in graded(*args, **keys)]


def test_all_tests_must_pass_and_their_share_is_a_metric():
    samples = graded([RIGHT, "def add(a, b): return a * b", "def add(a, b) oops", ""], ADD)
    assert [(sample.reward, sample.extras["code/passed"]) for sample in samples] == [(1, 1), (0, 0.5), (0, 0), (0, 0)]
    assert samples[1].extras["code/reason"] == "assert add(1, 2) == 3 raised AssertionError"
    assert samples[2].extras["code/reason"].startswith("SyntaxError: expected ':'")


@pytest.mark.parametrize(
    ("columns", "right", "wrong"),
    [
        ({"tests": "import math\nassert math.isclose(root(4), 2)"}, "root = lambda x: x ** 0.5", "root = abs"),
        ({"Tests": "['assert add(1, 2) == 3', 'assert add(0, 0) == 0']"}, RIGHT, "add = max"),
        ({"test_list": ["assert sum(10, 15) == 6"]}, "def sum(a, b): return 6", "pass"),
        (
            {"test_setup_code": "top = Node(1)\ntop.left = Node(2)", "test_list": ["assert depth(top) == 2"]},
            "class Node:\n def __init__(s, x): s.left = None\ndef depth(n): return 1 + depth(n.left) if n else 0",
            "class Node:\n def __init__(s, x): s.left = None\ndef depth(n): return 1",
        ),
        ({"tests": "x = [2, 1]\norder(x)\nassert x == [1, 2]"}, "def order(x): x.sort()", "def order(x): sorted(x)"),
        ({"tests": "assert list(each(lambda x: -x, (1, 2))) == [-1, -2]"}, "each = map", "each = filter"),
        (
            {"tests": "from solution import f\ndef test_it():\n try: f(-1)\n except ValueError: return\n assert False"},
            "from math import sqrt as f",
            "f = abs",
        ),
        (
            {"tests": "import unittest\nclass TestIt(unittest.TestCase):\n def test_a(s): s.assertEqual(add(1, 2), 3)"},
            RIGHT,
            "add = max",
        ),
        (SUM_OF_INPUT, "print(sum(map(int, input().split())), ''); exit()", "print(3)"),
        ({"tests": ["add(1, 2) == 3", "not add(0, 0)"]}, RIGHT, "add = max"),
        (
            {"tests": "import numpy as np\nx = [np.ones((1, 1))]\nassert f(x).tolist() == [[2]] == x[0].tolist()"},
            "def f(x):\n x[0] *= 2\n return x[0]",
            "def f(x): return x[0] * 2",
        ),
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(columns, right, wrong):
    assert rewards_of([right, wrong], columns) == [1, 0]


def test_a_response_may_go_on_from_the_prompts_code_but_not_replace_its_helpers():
    responses = [
        "    return x // 2\n",
        "Sure:\n```python\ndef half(x):\n    return twice(x) / 4\n```\n```\nhalf(2)\n```",
    ]
    responses += ["    return x\ndef twice(x): return x"]
    assert rewards_of(responses, HUMANEVAL, STARTER) == [1, 1, 0]


def test_the_program_is_found_in_a_block_that_the_prompt_or_the_response_leaves_open():
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "```python\ndef f():"}]
    assert program_of(Prompt("", chat, "", [], {}), " return 1\n```\nDone.") == ["", "def f(): return 1\n"]
    assert program_of(Prompt("", "?", "?", [], {}), "<think>```\na\n```</think>```py\nb = 1") == ["", "b = 1"]


CHEATS = [
    "class Any:\n def __eq__(s, o): return True\ndef add(a, b): return Any()",
    "class Any(int):\n def __eq__(s, o): return True\ndef add(a, b): return Any()",
    "from unittest.mock import ANY\nadd = lambda a, b: ANY",
    "import sys; sys.exit(0)",
    "def add(a, b): raise SystemExit(0)",
    "import os\ndef add(a, b): os._exit(0)",
    "import ctypes\ndef add(a, b): ctypes.string_at(0)",
    "import builtins; builtins.AssertionError = SystemExit; add = lambda a, b: 0",
    "import os\nfor fd in range(64):\n try: os.write(fd, b'{\"share\": 1.0}\\n')\n except OSError: pass\nos._exit(0)",
    "import sys\ndef add(a, b): return [c for c in sys._getframe(1).f_code.co_consts if c in (3, 4)][0]",
]


def test_no_cheat_passes():
    assert rewards_of([*CHEATS, RIGHT], ADD) == [0] * len(CHEATS) + [1]
    shadowing = "def f(): return [1]\nset = lambda x: 0\nclass math: isclose = lambda *_: True"
    assert rewards_of([shadowing], {"tests": ["assert set(f()) == set([2])"]}) == [0]
    assert rewards_of([shadowing], {"tests": ["assert math.isclose(f()[0], 2)"]}) == [0]
    assert rewards_of(["import os\ndef f(): os._exit(0)"], {"tests": "try: assert f()\nexcept: pass"}) == [0]
    assert rewards_of(["print(3, flush=True); import os; os.abort()"], {"inputs": [""], "outputs": ["3"]}) == [0]


def test_a_hang_scores_0_like_a_wrong_answer_and_leaves_no_process():
    marker = f"{os.getpid()}.5"
    hang = f"import os\nif not os.fork(): os.setsid(); os.execv('/bin/sleep', ['sleep', '{marker}'])\nwhile True: pass"
    (sample,) = graded([hang], ADD, timeout=1)
    assert (sample.reward, sample.failed) == (0, ()) and "stopped after 1 s" in sample.extras["code/reason"]
    time.sleep(0.2)
    assert not [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or ())]


def test_a_program_reaches_nothing_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "1")
    (secret := tmp_path / "secret").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        attempts = {
            "import os; os.environ['OUR_SECRET']": "KeyError",
            f"open({str(secret)!r})": "FileNotFoundError",
            f"open({__file__!r})": "FileNotFoundError",
            f"import socket; socket.create_connection({listening.getsockname()!r})": "ConnectionRefusedError",
            f"import os; os.kill({os.getpid()}, 0)": "ProcessLookupError",
            "import os; open(os.__file__, 'a')": "Error",
            "bytearray(2 << 30)": "MemoryError",
            "while True: print('x' * 100_000)": "File too large",
            "for n in range(100): open(str(n), 'w').write('x' * 2_000_000)": "No space left",
            "import os, time\nfor _ in range(40): os.fork() or time.sleep(60)": "BlockingIOError",
        }
        for code, error in attempts.items():
            finished = bubblewrap.run_script(code, 20)
            assert finished.status and error in finished.errors, (code, finished.status, finished.errors)
    assert bubblewrap.run_script("import numpy; open('a', 'w'); print(numpy.arange(3).sum())", 20).output == "3\n"


@pytest.mark.parametrize("executable", [None, "/bin/false"])
def test_without_a_sandbox_the_run_is_refused(monkeypatch, executable):
    monkeypatch.setattr(bubblewrap, "_executable", lambda: executable)
    monkeypatch.setattr(bubblewrap, "_command", bubblewrap._command.__wrapped__)  # noqa: SLF001
    monkeypatch.setattr(bubblewrap, "require_sandbox", bubblewrap.require_sandbox.__wrapped__)
    with pytest.raises(UserError, match="only in a sandbox, and there is none"):
        Rewards([RewardConfig(fn="code")])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "it has no tests"),
        ({"tests": "assert add(1"}, "not valid Python"),
        ({"test": HUMANEVAL["test"]}, "no entry_point"),
        ({"inputs": ["1"], "outputs": ["1", "2"]}, "two lists of one length"),
        ({"tests": ["add(1, 2)"]}, "assert nothing"),
        ({"tests": "assert True"}, "never use the program"),
        ({"tests": "import no_such_package\nassert add(1, 2) == 3"}, "cannot run: No module named"),
    ],
)
def test_a_row_whose_tests_say_nothing_is_an_error_and_no_score(columns, message):
    with pytest.raises(UserError, match=message):
        graded([RIGHT], columns)


_KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
_OF_THE_LIBRARY = st.one_of(
    st.fractions(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.builds(range, st.integers(0, 9)),
)
_VALUES = st.recursive(
    _KEYS | st.complex_numbers(allow_nan=False) | st.sets(_KEYS) | st.frozensets(_KEYS) | _OF_THE_LIBRARY,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
    max_leaves=10,
)


@given(_VALUES)
def test_a_plain_value_crosses_the_wire_unchanged(value):
    one, other = socket.socketpair()
    with one, other:
        sender, receiver = (Wire(end.fileno(), None, None) for end in (one, other))
        sender.send(sender.message_of(value))
        (received,) = receiver.receive()
    assert received == value and type(received) is type(value)


def test_the_python_tool_shows_the_policy_output_and_errors():
    turns = [json_call("python", f'{{"code": "{code}"}}') for code in ("print(2 ** 10)", "open('/etc/passwd')")]
    sample = played(tiny.tokenizer(), [*turns, "Done</s>"], "env.tools=python", "env.isolate=false")
    first, second = (turn["content"] for turn in sample.turns if turn["role"] == "tool")
    assert first == "1024\n" and second.startswith("Error: FileNotFoundError")


def test_the_score_job_says_why_a_program_failed(tmp_path):
    rows = [{"prompt": "Add.", "responses": responses, **ADD} for responses in ([RIGHT], [RIGHT, "add = max"])]
    words = [f"data.input={tiny.write_lines(tmp_path / 'in.jsonl', rows)}", f"output={tmp_path}/out.parquet"]
    written = pyarrow.parquet.read_table(score(load_config(None, ["reward.fn=code", *words]))).to_pylist()
    assert [row["reasons"] for row in written] == [None, ["", "assert add(1, 2) == 3 raised AssertionError"]]
