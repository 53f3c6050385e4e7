"""The sync to an fp8 engine, through vLLM's own quantizing layers. On a CPU, torch stands in for their two kernels."""

from types import SimpleNamespace

import pytest
import tiny
import torch

from rlhf import SyncError
from rlhf.inference.vllm import VllmEngine
from rlhf.inference.vllm_compat import import_vllm


@pytest.fixture
def trainer(make_trainer, monkeypatch):
    import_vllm()
    from vllm.model_executor.layers.quantization.online import fp8

    def quantize(weight, scale):
        return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def multiply(layer, hidden, bias):
        return torch.nn.functional.linear(hidden, (layer.weight.float() * layer.weight_scale).T.to(hidden.dtype), bias)

    if not tiny.ON_GPU:
        kernel = SimpleNamespace(process_weights_after_loading=lambda layer: None, apply_weights=multiply)
        monkeypatch.setattr(fp8.ops, "scaled_fp8_quant", quantize)
        monkeypatch.setattr(fp8, "init_fp8_linear_kernel", lambda **_: kernel)
    settings = ("rollout.engine=vllm", "model.dtype=bfloat16", "rollout.vllm.quantization=fp8", "algo.name=grpo")
    return make_trainer(*settings, "train.lr=1e-5", "train.steps=3")


def test_updates_that_fp8_rounds_away_raise_no_alarm(trainer):
    assert 0 < trainer.fit()["sync/logprob_gap"] < 0.5 and trainer.run.predictor.engine.is_quantized


@pytest.mark.parametrize("fault", ["is sent its old value", "keeps its old result"])
def test_one_stale_matrix_stops_the_run(trainer, monkeypatch, fault):
    from vllm.model_executor.model_loader.reload import layerwise

    name, send = "model.layers.1.mlp.down_proj", VllmEngine.send_weights
    copy = layerwise._copy_and_restore_kernel_tensors  # noqa: SLF001
    first = trainer.model.get_submodule(name).weight.detach().clone()

    def send_the_first(engine, tensors):
        return send(engine, ((key, first if key == f"{name}.weight" else tensor) for key, tensor in tensors))

    def keep_the_old(layer, info):
        is_stale = trainer.step > 0 and getattr(layer, "prefix", "") == name
        (layerwise._place_kernel_tensors if is_stale else copy)(layer, info)  # noqa: SLF001

    if fault == "is sent its old value":
        monkeypatch.setattr(VllmEngine, "send_weights", send_the_first)
    else:
        monkeypatch.setattr(layerwise, "_copy_and_restore_kernel_tensors", keep_the_old)
    with pytest.raises(SyncError, match=f"stale weights.*{name}"):
        trainer.fit()
