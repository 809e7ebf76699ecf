import httpx2
import pytest

from fraud_core.errors import TransientError
from fraud_core.models.system_one.pretrained import PretrainedBase
from fraud_core.settings import SYSTEM_ONE_BASE_VARIABLE


# huggingface_hub re-raises its HTTP client's error after the last retry; Xet raises RuntimeError.
@pytest.mark.parametrize("error_type", [httpx2.RemoteProtocolError, RuntimeError])
def test_a_dropped_download_is_transient(monkeypatch, error_type):
    def drop_connection(*arguments, **options):
        raise error_type("peer closed connection")

    monkeypatch.setattr("huggingface_hub.snapshot_download", drop_connection)
    with pytest.raises(
        TransientError, match=f"could not be downloaded.*{SYSTEM_ONE_BASE_VARIABLE}"
    ):
        PretrainedBase.resolve("team/encoder")
