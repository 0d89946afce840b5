"""A target's name and settings."""

import pytest

from npucc.dialects.targets import TARGETS, Target, host


def test_every_target_prints_as_the_text_that_makes_it():
    for target in (*TARGETS.values(), host()):
        changed = target.set(cores=6, scratchpad_bytes=4096)
        assert Target.parse(str(target)) == target
        assert Target.parse(str(changed)) == changed


@pytest.mark.parametrize("setting", ["vector_bytes=2", "vector_bytes=48", "cores=0", "speed=1"])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=setting):
        Target.parse(f"cpu,{setting}")
