"""The checksum by which a sync is verified."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.checksum import checksum


@given(st.integers(0, 499), st.integers(0, 499), st.sampled_from([torch.bfloat16, torch.float32]))
def test_opposite_one_bit_changes_do_not_cancel_in_a_checksum(first, second, dtype):
    tensor = torch.linspace(1, 2, 500).to(dtype)
    changed = tensor.clone()
    bits = changed.view(torch.int16 if dtype == torch.bfloat16 else torch.int32)
    bits[first] += 1
    bits[second] -= 1
    assert (checksum(changed) == checksum(tensor)) == (first == second)
