import pytest
import torch

from tersely import InputError
from tersely.hardware.device import Hardware, detect_profile
from tersely.hardware.settings import HardwareSettings


@pytest.fixture
def unusable_card(monkeypatch):
    def too_old():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update."
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", too_old)


@pytest.mark.parametrize(
    ("built_for", "message"),
    [("13.0", r"CUDA 13\.0.*too old \(found version 12020\).*newer NVIDIA driver"), (None, "without CUDA")],
)
def test_a_card_that_torch_cannot_use_stops_the_run(unusable_card, monkeypatch, built_for, message):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    for start in (lambda: detect_profile({}), lambda: Hardware.detect(HardwareSettings())):
        with pytest.raises(InputError, match=message):
            start()


def test_the_cpu_can_still_be_chosen(unusable_card):
    assert detect_profile({"hardware": {"device": "cpu"}}) == "cpu"
