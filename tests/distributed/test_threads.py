"""How many threads a rank uses."""

import pytest
import torch

from rlhf.distributed import groups, threads


@pytest.mark.parametrize(("device", "inside"), [("cuda", 1), ("cpu", 3)])
def test_a_gpu_rank_uses_one_thread_but_for_work_on_the_host(monkeypatch, device, inside):
    monkeypatch.setattr(groups, "device", lambda: torch.device(device))
    torch.set_num_threads(3)
    try:
        with threads.one_thread_on_gpu(), threads.one_thread_on_gpu():
            with threads.all_threads():
                assert torch.get_num_threads() == 3
            assert torch.get_num_threads() == inside
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
