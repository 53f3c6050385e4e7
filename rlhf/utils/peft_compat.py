"""The only file that touches peft's private names. tests/test_compat.py names any that an upgrade has removed."""

from peft.tuners.lora import ParamWrapper


def experts_have_outputs_first(layer: ParamWrapper) -> bool:
    """Whether the stacked weight that `layer` adapts is (experts, outputs, inputs), and not the reverse."""
    return layer._did_swap_in_out_features
