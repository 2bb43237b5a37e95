from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, in_fp8
from sync.tiny_moe import TinyMoe
from synced.on_device import assert_same_as_on_the_host, cases

torch = pytest.importorskip("torch", reason="torch is not installed; scripts/test_vllm.sh runs this test")


@pytest.mark.parametrize("method", [None, "block_wise_fp8"])
def test_torchs_operations_give_numpys_checksums(tmp_path, monkeypatch, method):
    from snapshot.weights.torch import TorchTensor

    moe = TinyMoe(tmp_path)
    sides = cases(moe, lambda sent: [as_bits(in_fp8(one, (128, 128))) for one in sent], method)
    copied, read = [], TorchTensor._read_bits
    monkeypatch.setattr(TorchTensor, "on_host", False)
    monkeypatch.setattr(TorchTensor, "_read_bits", lambda *given: copied.append((bits := read(*given)).size) or bits)

    def tensor(array):
        dtype = {"uint16": torch.bfloat16, "int8": torch.float8_e4m3fn}.get(array.dtype.name, torch.float32)
        return torch.from_numpy(np.ascontiguousarray(array)).view(dtype)

    def on_device(arrays):
        # A bare dict with FP8 on a device could be a running engine's, whose layout only the model knows.
        return SimpleNamespace(state_dict=lambda: {key: tensor(array) for key, array in arrays.items()})

    assert_same_as_on_the_host(on_device, copied, moe.predict(2, quantization=method), *sides)
