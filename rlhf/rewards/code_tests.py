"""A row's tests for reward.fn=code, and the program in a response."""

import ast
import builtins
import re
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from rlhf.data.chats import as_chat, literal
from rlhf.data.columns import column
from rlhf.errors import UserError
from rlhf.rewards.final_answer import reasoning_opened_by, without_reasoning
from rlhf.types import Columns, Messages, Prompt

COLUMNS = ("tests", "test", "test_list", "test_setup_code", "test_imports", "entry_point", "inputs", "outputs")
MAX_PROGRAM_CHARS = 1_000_000
_FENCED = re.compile(r"^[ \t]*```[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:^[ \t]*```|```\s*\Z|\Z)", re.DOTALL | re.MULTILINE)
_DEFINES = re.compile(r"^(?:async def|def|class) ", re.MULTILINE)


class Assertions(NamedTuple):
    """Tests that call the program. The fields are what `sandbox/inside/tests_side.py` is given."""

    statements: list[tuple[str, bool]]  # each with whether it counts as a test
    uncalled: list[str]  # test functions and classes that no statement runs
    modules: list[str]  # of the standard library, which the tests use without importing them
    of_program: list[str]  # built-in names that the program is to define anew
    starter: str  # code that the prompt gives, and that the response may go on from


class Cases(NamedTuple):
    """Tests of a program that reads standard input."""

    inputs: list[str]
    outputs: list[str]


class _ComparisonsAsAssertions(ast.NodeTransformer):
    """Reads a statement such as `double(2) == 4`, which Python would let pass, as an assertion."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Assert(node.value) if isinstance(node.value, ast.Compare | ast.BoolOp | ast.UnaryOp) else node


def tests_of(content: str | Messages, columns: Columns) -> Assertions | Cases:
    """Reads a row's tests. Raises `UserError`, with the rest of a sentence, if it has none that can run."""
    given = next((cell for name in ("tests", "test_list", "test") if (cell := column(columns, name))), None)
    if not given:
        return _cases(column(columns, "inputs"), column(columns, "outputs"))
    entry_point = str(column(columns, "entry_point") or "").strip()
    starter = _starter(content, entry_point)
    setup = [*_texts(column(columns, "test_imports")), *_texts(column(columns, "test_setup_code"))]
    tests = [ast.unparse(_ComparisonsAsAssertions().visit(_parsed(code))) for code in _texts(given)]
    tree = _parsed("\n".join([*setup, *tests]))
    if not re.search("assert|raise|fail|exit", ast.unparse(tree)):
        raise UserError("its tests assert nothing, so a wrong program would pass. Write them as `assert f(2) == 4`")
    statements = [(code, False) for code in setup]
    if starter:  # the tests take its helpers from here, where the program cannot have changed them
        helpers = [node for node in _parsed(starter).body if getattr(node, "name", None) != entry_point]
        statements = [(ast.unparse(node), False) for node in helpers] + statements
    if len(tests) > 1:
        statements += [(code, True) for code in tests]
    else:
        statements += [(ast.unparse(node), isinstance(node, ast.Assert | ast.Expr)) for node in _parsed(tests[0]).body]

    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    used = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if "check" in defined and "check" not in used:  # as in HumanEval
        if not entry_point:
            raise UserError("its tests define check, but it has no entry_point to call that with")
        statements.append((f"check({entry_point})", True))
    uncalled = [name for name in defined if name not in used and "test" in name.lower()]
    dotted = {
        node.value.id for node in ast.walk(tree) if isinstance(node, ast.Attribute) and type(node.value) is ast.Name
    }
    modules = dotted & sys.stdlib_module_names
    # If the tests name nothing but built-ins, as in `assert sum(10, 15) == 6`, the program is to define one of them.
    unknown = used - modules - vars(builtins).keys() - _bound_names(tree)
    imports_it = any(
        "solution" in ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)
    )
    of_program = [entry_point] if entry_point or unknown or imports_it else _innermost_call(tree)
    return Assertions(statements, uncalled, sorted(modules), of_program, starter)


def program_of(prompt: Prompt, response: str, starter: str = "") -> list[str]:
    """Returns the pieces of the response's program, to be run in turn.

    The program is the last fenced block that defines something, or else the last block, or else the whole response.
    """
    text = without_reasoning(reasoning_opened_by(prompt.text) + response[:MAX_PROGRAM_CHARS])
    last = as_chat(prompt.content, "assistant")[-1]
    if last["role"] == "assistant" and str(last["content"]).count("```") % 2:  # the response goes on in its block
        text = str(last["content"])[str(last["content"]).rindex("```") :] + text
    blocks = [code for language, code in _FENCED.findall(text) if language.lower() in ("", "py", "python", "python3")]
    code = ([block for block in blocks if _DEFINES.search(block)] or blocks or [text])[-1]
    goes_on_from_starter = code.lstrip("\n")[:1].isspace()
    return [starter + code] if goes_on_from_starter else [starter, code]


def _starter(content: str | Messages, entry_point: str) -> str:
    """Returns the prompt if it is code that begins the entry point, as HumanEval's is."""
    text = str(as_chat(content)[-1]["content"])
    text = text if text.endswith("\n") else text + "\n"
    with suppress(UserError):
        if entry_point and any(getattr(node, "name", None) == entry_point for node in _parsed(text).body):
            return text
    return ""


def _cases(inputs: object, outputs: object) -> Cases:
    inputs, outputs = literal(inputs), literal(outputs)
    if not (inputs and outputs):
        raise UserError("it has no tests. Give it a column tests, test or test_list, or lists inputs and outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise UserError("its inputs and outputs must be two lists of one length")
    return Cases(list(map(_as_lines, inputs)), list(map(_as_lines, outputs)))


def _as_lines(case: object) -> str:
    return "\n".join(map(str, case)) if isinstance(case, list) else str(case)


def _texts(cell: Any) -> list[str]:
    """A cell that is one text, or a list of them. A CSV file holds the list as a text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = literal(cell)
    texts = cell if isinstance(cell, list) else [cell] if cell else []
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"its tests must be one text or a list of statements, not {cell!r:.60}")
    return [text.strip() for text in texts]


def _parsed(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "<tests>", "exec", dont_inherit=True)  # which finds more mistakes than parsing does
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"its tests are not valid Python: {error}") from None


def _bound_names(tree: ast.Module) -> set[str]:
    """The names that the tests assign, define, import or take as arguments."""
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        bound.add(getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "arg", ""))
    return bound


def _innermost_call(tree: ast.Module) -> list[str]:
    """The name of the first function that is called on no other call's result."""
    for node in ast.walk(tree):
        is_named_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if is_named_call and sum(isinstance(inner, ast.Call) for inner in ast.walk(node)) == 1:
            return [node.func.id]  # type: ignore[attr-defined]
    return []
