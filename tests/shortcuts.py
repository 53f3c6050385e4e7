"""What keeps `make test` quick."""

import functools
from unittest import mock

import pytest

from rlhf.inference.vllm_compat import import_vllm
from rlhf.tracking.report import write_report


def write_report_without_charts(*args):
    """Drawing them takes longer than a tiny run."""
    with mock.patch("matplotlib.figure.Figure"):
        write_report(*args)


def import_vllm_for_many_starts():
    """On a CPU, each engine would search every module again for the kernels that the first one has replaced."""
    import_vllm().LLM  # noqa: B018
    from vllm.platforms import current_platform as platform

    platform.register_triton_kernel_overrides = functools.cache(platform.register_triton_kernel_overrides)


def wide(*values):
    """A cell of a matrix that is left to `make test-all`, since other cells show the same behaviour."""
    return pytest.param(*values, marks=pytest.mark.wide)


ZERO_STAGES = [0, wide(1), 2, 3]  # stages 1 and 2 share one optimizer class in DeepSpeed
