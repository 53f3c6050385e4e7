"""Writes the table of model families in docs/scaling.md from the results of the tests of each family.

`make families` runs both. A cell that failed or did not run has no result, and the table is then left as it is.
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import families  # noqa: E402

HEADER = "| Family | `hf` | vLLM on a CPU | LoRA reaches vLLM | Images | Splits |\n|---|---|---|---|---|---|\n"


def row_of(name: str, results: dict[tuple[str, ...], dict]) -> str:
    kinds = ("text", "images") if name in families.WITH_IMAGES else ("text",)
    cells = [
        (name, weights, engine, data) for weights in ("full", "lora") for engine in ("vllm", "hf") for data in kinds
    ]
    if missing := [cell for cell in (*cells, (name, "split")) if cell not in results]:
        sys.exit(f"The cell {'-'.join(missing[0])} has not passed.")
    on_hf, on_vllm = results[name, "lora", "hf", "text"], results[name, "lora", "vllm", "text"]
    route = "As an adapter" if on_vllm["route"] == "adapter" else "Merged"
    images = ""
    if "images" in kinds:
        images = "On `hf`" if results[name, "full", "vllm", "images"]["falls_back"] else "On both"
    splits = " and ".join(part for part in ("sequences", "experts") if results[name, "split"][part]).capitalize()
    title = families.FAMILIES[name].title
    return f"| {title} | {on_hf['dtype']} | {on_vllm['dtype']} | {route} | {images} | {splits} |\n"


def main(path: str) -> None:
    results = {tuple(each["cell"]): each for each in map(json.loads, Path(path).read_text().splitlines())}
    table, page = HEADER + "".join(row_of(name, results) for name in families.FAMILIES), ROOT / "docs/scaling.md"
    page.write_text(re.sub(r"^\| Family \|.*\n(\|.*\n)+", table, page.read_text(), flags=re.MULTILINE))


if __name__ == "__main__":
    main(sys.argv[1])
