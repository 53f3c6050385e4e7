"""A job across hosts: a cut link, a slow rank, and a Ray cluster that was started elsewhere."""

import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import tiny
from comparing import COMMON, assert_same_steps
from hosts import can_make_hosts, two_hosts
from processes import finish, ranks, run, start, wait_for

from rlhf.utils.launcher import usable_cores

WAITS_AT_STEP_3 = """
import pathlib, time

def reward(completion_ids, trainer_state):
    while trainer_state.global_step == 2 and pathlib.Path({flag!r}).exists():
        time.sleep(0.1)
    return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


@pytest.mark.cpu_only("both hosts would take the first GPU")
@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root and iproute2")
@pytest.mark.parametrize(
    ("rendezvous", "settings"),
    [
        pytest.param("static", "cluster.peer_timeout=6", marks=pytest.mark.wide),
        pytest.param("c10d", "rollout.engine=vllm", marks=pytest.mark.wide),
    ],
)
def test_a_cut_link_stops_both_hosts_and_the_same_command_resumes(
    settings_for, make_trainer, tmp_path, rendezvous, settings
):
    flag, output = tmp_path / "wait", tmp_path / "hosts"
    flag.touch()
    (tmp_path / "waits.py").write_text(WAITS_AT_STEP_3.format(flag=str(flag)))
    common = (*COMMON, settings, "train.steps=4", "checkpoint.every=2")
    command = ("launch/ppo.py", *settings_for(*common, f"reward.fn={tmp_path}/waits.py:reward", f"output={output}"))
    with two_hosts() as hosts:
        nodes = hosts.torchrun(*command, rendezvous=rendezvous)
        wait_for((output / "checkpoint-2").exists, nodes[0])
        hosts.set_link("down")
        cut = time.monotonic()
        flag.unlink()  # so that both go on, into a collective that cannot end
        for number, node in enumerate(nodes):
            printed = finish(node, status=None, timeout=cut + 120 - time.monotonic())
            print(f"Host {number} had stopped {time.monotonic() - cut:.0f} s after the cut:\n{printed}")
            assert printed.count("rlhf: error") == printed.count("The network between the hosts is down") == 1
        hosts.set_link("up")
        assert "Resuming from" in "".join(map(finish, hosts.torchrun(*command, rendezvous=rendezvous)))
    alone = make_trainer(*common)
    alone.fit()
    assert_same_steps(output, alone.output)


OWN_SCRIPT = """
import os, sys, time, rlhf

trainer = rlhf.Trainer(rlhf.load_config(None, sys.argv[1:]))
trainer.fit()
if os.environ["RANK"] == "1":
    os._exit(0)  # with no goodbye, as a process of multiprocessing's ends
time.sleep(7)
print("rank 0 went on alone")
"""


@pytest.mark.wide
@pytest.mark.cpu_only("both hosts would take the first GPU")
@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need root and iproute2")
def test_a_cut_link_stops_a_users_own_script_only_while_it_trains(settings_for, tmp_path):
    flag, output = tmp_path / "wait", tmp_path / "hosts"
    flag.touch()
    (tmp_path / "waits.py").write_text(WAITS_AT_STEP_3.format(flag=str(flag)))
    (tmp_path / "own.py").write_text(OWN_SCRIPT)
    words = ("cluster.peer_timeout=6", "train.steps=4", "checkpoint.every=2", f"reward.fn={tmp_path}/waits.py:reward")
    command = (tmp_path / "own.py", *settings_for(*words, f"output={output}"))
    with two_hosts() as hosts:
        nodes = hosts.torchrun(*command)
        wait_for((output / "checkpoint-2").exists, nodes[0])
        hosts.set_link("down")
        flag.unlink()
        assert all("The network between the hosts is down" in finish(node, status=None, timeout=90) for node in nodes)
        hosts.set_link("up")
        printed = "".join(map(finish, hosts.torchrun(*command)))
    assert "Resuming from" in printed and "rank 0 went on alone" in printed and "rlhf: error" not in printed


BUSY_RANK = """
import ctypes, time, torch
from rlhf.config.schema import ClusterConfig
from rlhf.distributed import groups
from rlhf.cli.process import job_process, join_ranks

with job_process():
    join_ranks(ClusterConfig(timeout=600, peer_timeout=6))
    if groups.rank() == 1:
        ctypes.PyDLL(None).sleep(8)  # holds the interpreter, as a long write does
    groups.world().barrier()
    print("a busy rank was waited for", flush=True)
    groups.initialize(ClusterConfig(timeout=2))
    of_a_library = torch.distributed.new_group(backend="gloo")  # with no timeout, as DeepSpeed and vLLM make theirs
    if groups.rank() == 1:
        time.sleep(100)
    try:
        torch.distributed.barrier(of_a_library)
    except RuntimeError as error:
        print("a library's group:", error, flush=True)
    groups.world().barrier()
"""


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_a_busy_rank_is_waited_for_until_the_timeout_of_every_group(tmp_path):
    (tmp_path / "busy.py").write_text(BUSY_RANK)
    printed = run(*ranks(2), tmp_path / "busy.py", status=None)
    assert printed.count("a busy rank was waited for") == 2 and "out of reach" not in printed
    assert printed.count("Timed out waiting 2000ms") == 2 and "than cluster.timeout allows" in printed


ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
READS_ITS_ENVIRONMENT = """
import os

def reward(completions):
    names = ("HF_TOKEN", "WANDB_API_KEY", "NCCL_DEBUG_SUBSYS")
    threads = int(os.environ["OMP_NUM_THREADS"])
    return [1000 * threads + sum(len(os.environ.get(name, "")) for name in names)] * len(completions)
"""


@pytest.mark.wide
def test_a_ray_cluster_gets_the_commands_variables_and_writes_no_secret_down(
    settings_for, tmp_path_factory, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    folder = tmp_path_factory.mktemp("r")
    variables = {"HF_TOKEN": "hf_planted0secret", "WANDB_API_KEY": "wandb0planted0secret", "NCCL_DEBUG_SUBSYS": "INIT"}
    (folder / "reads.py").write_text(READS_ITS_ENVIRONMENT)
    rows = tiny.write_lines(folder / "rows.jsonl", [{"prompt": "a", "responses": ["b"]}])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    logs = Path(f"/tmp/ray-{port}")  # a socket's path must be short
    head = "start --head --block --num-cpus=3 --node-ip-address=127.0.0.1 --include-dashboard=false"
    for_ray = ON_LOOPBACK | {"RAY_AUTH_TOKEN": "ray0planted0secret"}  # a cluster does not start without a token
    cluster = start(
        "-m", "ray.scripts.scripts", *head.split(), f"--port={port}", f"--temp-dir={logs}", variables=for_ray
    )
    try:
        wait_for(lambda: list(logs.glob("session_latest/sockets/raylet")), cluster)
        common = (f"reward.fn={folder}/reads.py:reward", "ray.workers=1", f"ray.address=127.0.0.1:{port}")
        printed = ""
        for command in (
            ("grpo", *settings_for(*common, "output=run", "train.steps=1")),
            ("score", *common, f"data.input={rows}", "output=scores.jsonl"),
        ):
            printed += finish(start("-m", "rlhf", *command, cwd=folder, variables=variables | for_ray))
        expected = 1000 * usable_cores() + sum(map(len, variables.values()))  # a lone worker has all of its node's
        assert tiny.read_lines(folder / "run/metrics.jsonl")[0]["reward/mean"] == expected
        assert tiny.read_lines(folder / "scores.jsonl")[0]["scores"] == [expected]
        written = [path for place in (folder, logs) for path in place.rglob("*") if path.is_file()]
        assert any(b"NCCL_DEBUG_SUBSYS" in path.read_bytes() for path in written)  # Ray does log a runtime_env
        assert [path for path in written if b"planted0secret" in path.read_bytes()] == []
        assert "planted0secret" not in printed
    finally:
        family = psutil.Process(cluster.pid).children(recursive=True) if cluster.poll() is None else []
        for process in (cluster, *filter(psutil.Process.is_running, family)):
            process.kill()
        subprocess.run(["rm", "-rf", logs])
