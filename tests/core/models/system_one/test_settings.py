import pytest

from fraud_core.models.system_one.settings import CPU, DEFAULT, GPU, SystemOneSettings


def test_the_default_on_a_gpu_is_the_gpu_preset_with_the_users_changes():
    assert DEFAULT.to_gpu_preset() == GPU
    changed = DEFAULT.model_copy(update={"batch_size": 4}).to_gpu_preset()
    assert changed == GPU.model_copy(update={"batch_size": 4})


@pytest.mark.parametrize(
    "invalid_settings",
    [{"batch_size": 0}, {"supervised_epochs": 0, "rlcd_epochs": 0}, {"float16_tolerance": -1}],
)
def test_invalid_settings_are_rejected(invalid_settings):
    with pytest.raises(ValueError, match=next(iter(invalid_settings))):
        SystemOneSettings.model_validate(CPU.model_dump() | invalid_settings)
