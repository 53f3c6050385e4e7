"""report.html and the warnings."""

import os
import re
import shutil
import subprocess

import pytest
import tiny

from rlhf.cli.main import main
from rlhf.tracking.warnings import diagnose, who_waits

SCRIPT = "</div><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
HEALTHY = {
    "reward/flat_groups": 0.3,
    "response/truncated": 0.1,
    "policy/entropy": 1.0,
    "kl/ref": 3,
    "response/tokens_mean": 20,
}


@pytest.mark.parametrize(
    ("late", "key"),
    [
        ({"reward/flat_groups": 0.9}, "algo.refills"),
        ({"response/truncated": 0.8}, "rollout.max_tokens"),
        ({"response/truncated": 0.8, "response/turns_mean": 2}, "env.turn_tokens"),
        ({"policy/entropy": 0.05}, "algo.entropy_coef"),
        ({"kl/ref": 40}, "algo.kl_coef"),
    ],
)
def test_each_warning_names_a_key_to_change(late, key):
    (message,) = diagnose([HEALTHY] * 10 + [HEALTHY | late] * 5).values()
    assert key in message and not diagnose([HEALTHY] * 15) and not diagnose([])


@pytest.mark.parametrize(
    ("waits", "advice"),
    [
        ({"time/wait": 4, "time/engines_wait": 0}, "raise rollout.dedicated_ranks"),
        ({"time/wait": 0, "time/engines_wait": 4}, "lower rollout.dedicated_ranks"),
        ({"time/wait": 4, "time/engines_wait": 4}, "take turns, so raise rollout.max_staleness"),
        ({"time/wait": 1, "time/engines_wait": 1}, "balanced"),
        ({"time/wait": 4}, "waits for its environment for 40% of a step"),
    ],
)
def test_the_report_says_which_side_waits(waits, advice):
    assert advice in who_waits([{"time/step": 10} | waits] * 5)
    assert who_waits([{"time/step": 10}] * 5) is None


@pytest.fixture
def page(make_trainer, tmp_path, capsys):
    first = make_trainer("data.eval=builtin:reviews-eval", "algo.kl_coef=0.1", "rollout.max_tokens=2")
    first.fit()
    assert (
        "answers are cut off" in capsys.readouterr().out
        and "answers are cut off" in (first.output / "report.html").read_text()
    )
    answers = first.output / "evals/step-2.jsonl"
    tiny.write_lines(answers, [row | {"response": SCRIPT} for row in tiny.read_lines(answers)])
    live = make_trainer("train.lr=0.5")
    (live.output / "metrics.jsonl").write_text('{"step": 1, "rew')
    main(["report", str(first.output), str(live.output), "--output", str(tmp_path / "both.html")])
    return tmp_path / "both.html"


def test_a_comparison_with_a_live_run_needs_nothing_from_outside(page):
    text = page.read_text()
    assert text.partition("By data source")[0].count("<figure>") == 6
    assert "0 of 2" in text and "<td>train.lr</td>" in text.partition("<summary>Every key")[0]
    assert "<script" not in text and all(
        link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', text)
    )


def test_a_rewards_keys_have_rows_of_their_own(make_trainer):
    trainer = make_trainer("reward=[{fn: exact}, {fn: length, weight: 0.25}]", reward=None)
    main(["report", str(trainer.output)])
    assert re.search(r"<td>reward.1.weight</td>\s*<td[^>]*>0.25<", (trainer.output / "report.html").read_text())


def in_a_browser(page, tmp_path):
    quiet = (
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    )
    command = [
        "chromium",
        "--headless",
        *["--no-sandbox"] * (os.geteuid() == 0),
        *quiet,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_the_search_filters_and_a_models_text_stays_text(page, tmp_path):
    written = page.read_text()
    typing = """<script>onload = () => { const box = document.querySelector('input');
        box.value = 'THE river'; box.dispatchEvent(new Event('input')); }</script>"""
    page.write_text(written.replace("<meta http-equiv", typing + "<meta http-equiv"))  # before the policy forbids it
    rows = re.findall('<tr class="listed"(.*?)</tr>', in_a_browser(page, tmp_path), re.DOTALL)
    assert {(row.startswith(" hidden"), "The river" in row) for row in rows} == {(True, False), (False, True)}

    page.write_text(re.sub(r"<meta http-equiv[^>]*>", "", written))  # so that the escaping alone is tested
    shown = in_a_browser(page, tmp_path)
    assert "<title>run-0, run-1</title>" in shown and "&lt;script&gt;document.title" in shown and "<script" not in shown
