"""An evaluation's results as a table, a plot and a run in each tracker."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf.config.schema import Config
from rlhf.jobs.evals.summary import HEADLINES
from rlhf.tracking.services import Services
from rlhf.utils.console import terminal

Results = Sequence[dict[str, Any]]
_SHOWN_CATEGORIES, _WIDEST = 30, 1000


def show_results(results: Results, config: Config, folder: Path) -> None:
    names = list(dict.fromkeys(name for result in results for name in result if f"{name}_stderr" in result))
    table = Table("", "rows", *names, box=None)
    for result in results:
        categories = list(result.get("categories", {}).items())[: _SHOWN_CATEGORIES * (len(results) == 1)]
        for label, row in ((result["checkpoint"], result), *((f"  {name}", part) for name, part in categories)):
            shown = "".join(character for character in label if character.isprintable())
            table.add_row(Text(shown), str(row["rows"]), *(_with_error(row, name) for name in names))
    Console(file=terminal().file, width=_WIDEST).print(table)  # a narrow terminal would cut names and figures short
    steps = [result for result in results if result["step"] is not None]
    if len(steps) > 1:
        _plot(steps, [name for name in HEADLINES if all(name in result for result in steps)], folder / "results.png")
    services = Services(config, folder, secrets.token_hex(4))
    for result in results:
        services.log(result["step"] or 0, {f"eval/{name}": result[name] for name in names if name in result}, "eval")
    services.finish(failed=False)


def _with_error(row: dict[str, Any], name: str) -> str:
    error = row.get(f"{name}_stderr")
    return "" if name not in row else f"{row[name]:.4f}" + ("" if error is None else f" ±{error:.4f}")


def _plot(results: Results, names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * max(len(names), 1), 3.2), layout="constrained")
    for number, name in enumerate(names, start=1):
        axes = figure.add_subplot(1, len(names), number, xlabel="step", title=f"{name}, with its standard error")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        values, errors = ([result[key] or 0 for result in results] for key in (name, f"{name}_stderr"))
        axes.errorbar([result["step"] for result in results], values, errors, marker="o", capsize=3)
    figure.savefig(path, dpi=120)
