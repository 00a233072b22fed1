import os
from pathlib import Path
from pickle import UnpicklingError

import pytest
import torch

from svcr.extract.state_dict import load_state_dict

PATH = Path("weights.pth")


@pytest.mark.parametrize("is_zip", [True, False])
def test_both_formats_give_the_saved_tensors(is_zip):
    expected = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)).state_dict()
    expected["view"], expected["half"] = expected["0.weight"][1:].mT, torch.arange(3).half()
    torch.save(expected, PATH, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(load_state_dict(PATH), expected, rtol=0, atol=0)


@pytest.mark.parametrize("missing_bytes", [1, 3000])
def test_truncated_legacy_file_is_rejected(missing_bytes):
    torch.save({"weight": torch.ones(1000)}, PATH, _use_new_zipfile_serialization=False)
    PATH.write_bytes(PATH.read_bytes()[:-missing_bytes])
    with pytest.raises(ValueError, match="truncated"):
        load_state_dict(PATH)


def test_legacy_file_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    torch.save({"weight": Payload()}, PATH, _use_new_zipfile_serialization=False)
    with pytest.raises(UnpicklingError):
        load_state_dict(PATH)
    assert not Path("executed").exists()
