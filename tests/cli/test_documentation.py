"""The README's commands run, and the manual is current."""

import ast
import json
import os
import re
import runpy
import socket
import subprocess
from pathlib import Path

import pytest
import tiny
import transformers
from processes import ROOT, run


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_readmes_commands(clone):
    with socket.socket() as free:  # for torchrun, whose usual port may be taken
        free.bind(("127.0.0.1", 0))
        settings = {"PET_MASTER_PORT": str(free.getsockname()[1]), "WANDB_MODE": "offline"}
    command = ["bash", "-ec", readme_blocks("sh")[1]]
    ran = subprocess.run(command, cwd=clone, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.count("Engine: vllm") == 2 and len(tiny.read_lines(clone / "runs/capitals/metrics.jsonl")) == 3
    assert [len(row["responses"]) for row in tiny.read_lines(clone / "runs/answers.jsonl")] == [1] * 6


def test_the_readmes_python(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone)
    monkeypatch.setenv("WANDB_MODE", "offline")
    (clone / "readme.py").write_text(readme_blocks("python")[0])
    runpy.run_path("readme.py", run_name="__main__")["trainer"].close()
    assert len(ast.literal_eval(capsys.readouterr().out.splitlines()[-1])) == 1
    assert tiny.read_lines(clone / "runs/grpo/metrics.jsonl")[1]["reward/brevity"] < 0


def test_the_manuals_python_with_objects(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[0]
    (clone / "objects.py").write_text(code)
    runpy.run_path("objects.py", run_name="__main__")["trainer"].close()
    before = tiny.read_lines(clone / "runs/doubles/evals/metrics.jsonl")[0]["eval/loss"]
    assert float(capsys.readouterr().out.splitlines()[-1]) < before


def test_the_manuals_learner(clone, monkeypatch):
    monkeypatch.chdir(clone)
    Path("mine.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[2])
    runpy.run_path("mine.py")["predictor"].close()
    saved = transformers.AutoModelForCausalLM.from_pretrained("runs/mine").to(tiny.DEVICE)
    assert 0 < (saved.lm_head.weight - tiny.model().lm_head.weight).abs().max() < 2e-5


@pytest.mark.wide
def test_the_quick_start(clone):
    """A random model answers no sum, so an entropy bonus gives it something to learn."""
    page = (ROOT / "docs/quickstart.md").read_text()
    blocks = {
        language: re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) for language in ("sh", "yaml", "python")
    }
    config = blocks["yaml"][0].replace("steps: 12", "steps: 2").replace("name: grpo", "name: grpo, entropy_coef: 0.1")
    (clone / "sums.yaml").write_text(config + "wandb: {mode: disabled}\n")
    (clone / "sums.py").write_text(blocks["python"][0])
    command = ["bash", "-ec", "\n".join(["source .venv/bin/activate", *blocks["sh"], "python sums.py"])]
    variables = os.environ | {"WANDB_MODE": "disabled"}
    ran = subprocess.run(command, cwd=clone, env=variables, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert (clone / "runs/sums-eval/results.jsonl").exists() and (clone / "runs/sums-python/final").is_dir()


@pytest.mark.wide
@pytest.mark.cpu_only
def test_the_worked_pipeline(clone, model_folder):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    model = tiny.model(auto_class=transformers.AutoModelForSequenceClassification, pad_token_id=tiny.EOS, **labels)
    scorer, tokenizer = clone / "scorer", tiny.tokenizer()
    model.save_pretrained(scorer)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(scorer)
    small = {"MODEL": model_folder(), "SCORER": str(scorer), "PROMPTS": "8", "STEPS": "2", "WANDB_MODE": "disabled"}
    command = ["bash", "-ec", "source .venv/bin/activate; examples/pipeline/run.sh"]
    ran = subprocess.run(command, cwd=clone, env=os.environ | small, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for start, end in json.loads((clone / "runs/pipeline/results.json").read_text()).values():
        assert abs(start["kl"]) < end["kl"] / 10  # in bfloat16 the start is not quite zero
    assert (clone / "runs/pipeline/reward-against-kl.png").exists()


def test_the_page_of_keys_is_current():
    assert run("scripts/configuration.py") == (ROOT / "docs/configuration.md").read_text()


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )
