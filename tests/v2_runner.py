"""Runs a script with vLLM on its V2 model runner, the one that GPUs take: python v2_runner.py SCRIPT ARGUMENTS.

On a CPU, the runner's own kernels then run in Triton's interpreter. That is slow, and needs a process of its own.
"""

import os
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    from rlhf.inference.vllm_compat import import_vllm

    with mock.patch.dict(backends, cpu=SimpleNamespace(driver=None)):  # vLLM looks for a back end that can compile
        import_vllm()
        import vllm.triton_utils  # noqa: F401
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this one kernel, and vLLM has it in torch too

sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
