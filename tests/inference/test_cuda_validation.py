"""vLLM's own validation, as it stands for CUDA and its V2 runner, accepts every engine and request of a GPU run."""

import json

from on_cuda import ENGINES
from processes import ROOT, run


def test_vllm_accepts_every_engine_and_request_and_has_a_graph_for_every_batch(tmp_path):
    run(ROOT / "tests/on_cuda.py", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results.pop("environment") == {"FlashInfer samples": False} and list(results) == list(ENGINES)
    assert {name: result["refused"] for name, result in results.items() if "refused" in result} == {}
    assert results.pop("the user's graphs")["largest graph"] == 8
    assert [name for name, result in results.items() if result["largest graph"] < result["rows"]] == []
    assert results["1024 rows"]["rows"] == 1024
