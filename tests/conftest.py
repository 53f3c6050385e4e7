import functools
import gc
import http.server
import importlib.machinery
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import supervised
import tiny
import torch
from hypothesis import settings
from job_rows import ROWS
from processes import ROOT
from pyarrow import parquet
from shortcuts import import_vllm_for_many_starts, write_report_without_charts

from rlhf import Trainer, load_config
from rlhf.inference import vllm_options

pytest.register_assert_rewrite("comparing")

# Tiny models gain nothing from threads, and one thread gives the same rounding on any number of cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
if tiny.ON_GPU:  # so that float32 is float32, and a run repeats to the bit
    os.environ.update(TRITON_F32_DEFAULT="ieee", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    torch.backends.cuda.enable_mem_efficient_sdp(False)


def pytest_xdist_auto_num_workers():
    return 0 if tiny.ON_GPU else 2  # the engines of two processes would compete for the GPU's memory


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test that starts a process or vLLM")


@pytest.fixture(scope="session", autouse=True)
def quick(request):
    """With --quick, a test is skipped at the moment that it would start a process or import vLLM."""

    class NoVllm:
        def find_spec(self, name, *_):
            if name == "vllm":
                return importlib.machinery.ModuleSpec(name, self)

        def create_module(self, spec):
            pytest.skip("it needs vLLM")

        def exec_module(self, module):
            pass

    def start(process, command, *args, original=subprocess.Popen.__init__, **options):
        process._child_created = False  # noqa: SLF001
        if command[0] in (sys.executable, "bash", "make") or str(command[0]).endswith(("chromium", "bwrap")):
            pytest.skip("it starts a process")
        original(process, command, *args, **options)  # a library may ask a compiler for its version

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--quick"):
            patch.setattr(sys, "meta_path", [NoVllm(), *sys.meta_path])
            patch.setattr(subprocess.Popen, "__init__", start)
        yield request.config.getoption("--quick")


def pytest_runtest_setup(item):
    if not tiny.ON_GPU:
        return
    if mark := item.get_closest_marker("cpu_only"):
        pytest.skip(*mark.args)
    if (mark := item.get_closest_marker("ranks")) and mark.args[0] > torch.cuda.device_count():
        pytest.skip(f"it needs {mark.args[0]} GPUs")


@pytest.fixture(scope="session", autouse=True)
def small_eager_engines():
    """On a GPU, each of the many engines would compile for a minute, and one with no plan would fill the card."""

    def arguments(*args, usual=vllm_options.gpu_arguments, **options):
        chosen = usual(*args, **options)
        share = min(chosen["gpu_memory_utilization"], 0.05)
        return {"kv_cache_memory_bytes": 1 << 27} | chosen | {"enforce_eager": True, "gpu_memory_utilization": share}

    with pytest.MonkeyPatch.context() as patch:
        if tiny.ON_GPU:
            patch.setattr(vllm_options, "gpu_arguments", arguments)
        yield


@pytest.fixture(scope="session", autouse=True)
def imported_for_good(quick):
    """Each engine's start and close collects garbage, which is quick once the libraries' objects are out of its way."""
    if not quick and find_spec("vllm"):
        import_vllm_for_many_starts()
    import deepspeed  # noqa: F401

    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def reports_without_charts(monkeypatch):
    """For the report that ends each run. `rlhf report` still draws its charts."""
    monkeypatch.setattr("rlhf.tracking.tracker.write_report", write_report_without_charts)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def saved(name="llama", **options):
        folder = tmp_path_factory.mktemp(name)
        tiny.model(name, **options).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    return saved


@pytest.fixture
def settings_for(model_folder, tmp_path):
    """key=value words for a small run."""
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", [{"prompt": p, "answer": "4"} for p in tiny.PROMPTS])
    runs = itertools.count()

    def words(*overrides, model="llama"):
        return [
            *(f"model.path={model_folder(model)}", "model.dtype=float32", f"data.train={prompts}"),
            *(f"output={tmp_path}/run-{next(runs)}", "wandb.mode=disabled", "train.steps=2", "train.lr=1e-3"),
            *("rollout.engine=hf", "rollout.prompts=3", "rollout.samples=4", "rollout.max_tokens=10"),
            *(["rollout.share_weights=false"] if tiny.ON_GPU else []),  # as on a CPU, so that the sync is tested
            *overrides,
        ]

    return words


@pytest.fixture
def make_trainer(settings_for):
    made = []

    def make(*overrides, model="llama", reward=tiny.varied, **options):
        # In this process, where a test's function can watch the trainer. Workers have tests of their own.
        made.append(
            Trainer(
                load_config(None, settings_for("reward.isolate=false", *overrides, model=model)),
                reward=reward,
                **options,
            )
        )
        return made[-1]

    yield make
    for trainer in made:
        trainer.close()


@pytest.fixture
def make_supervised(model_folder, tmp_path):
    """A trainer for sft, reward_model or dpo."""
    made = []

    def make(method, *overrides, rows=None, **options):
        words = supervised.settings(method, model_folder(), tmp_path, *overrides, rows=rows)
        made.append(Trainer(load_config(None, words), **options))
        return made[-1]

    yield make
    for trainer in made:
        trainer.close()


@pytest.fixture
def job_settings(model_folder, tmp_path):
    """key=value words for a small batch job, whose input is `rows`."""

    def made(output, *more, rows=ROWS):
        source = tiny.write_lines(tmp_path / f"in-{output.partition('.')[0]}.jsonl", rows)
        common = (
            "model.dtype=float32",
            "rollout.engine=hf",
            "rollout.temperature=0",
            "rollout.max_tokens=8",
            "wandb.mode=disabled",
        )
        return [
            f"model.path={model_folder()}",
            f"data.input={source}",
            f"output={tmp_path / output}",
            "task.chunk=2",
            *common,
            *more,
        ]

    return made


@pytest.fixture
def run_job(job_settings, tmp_path):
    """Runs a batch job, and returns the rows that it wrote."""

    def done(job, output, *more, **options):
        job(load_config(None, job_settings(output, *more, **options)))
        path = tmp_path / output
        if path.suffix == ".parquet":
            return parquet.read_table(path).to_pylist()
        return tiny.read_lines(path / "results.jsonl" if path.is_dir() else path)

    return done


@pytest.fixture
def in_copy_of(tmp_path, monkeypatch):
    """The folders in tests/fixtures are as they were written, and must never be made again. They share one model."""

    def enter(name):
        shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path, ignore=lambda *_: ["run"], dirs_exist_ok=True)
        shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)

    return enter


@pytest.fixture
def clone(tmp_path, model_folder):
    """A folder like a checkout, where the README's model is a tiny one under the same name."""
    for name in ("launch", "configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copytree(model_folder(max_position_embeddings=2048), tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"')
    return tmp_path


@pytest.fixture
def reward_server():
    """Gives its reward config, a list for the replies that it is to send, and the requests that it got."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            reply = script.pop(0)
            reply = reply(request) if callable(reply) else reply
            self.send_response(reply if isinstance(reply, int) else 200)
            if reply == 429:
                self.send_header("Retry-After", "1.5")
            self.end_headers()
            if reply == "drip":
                for _ in range(20):
                    self.wfile.write(b" ")
                    time.sleep(0.1)
            self.wfile.write(str(reply).encode())

        def log_message(self, *_):
            pass

    script, requests = [], []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield {"url": f"http://127.0.0.1:{running.server_port}/reward", "timeout": 0.5}, script, requests
        running.shutdown()
