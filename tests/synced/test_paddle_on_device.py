import paddle
import pytest
from synced.on_device import assert_same_as_on_the_host, cases
from synced.test_checksums import METHODS, quantized

from snapshot.weights.paddle import PaddleTensor


@pytest.mark.parametrize("method", [None, *METHODS])
def test_paddles_operations_give_numpys_checksums(moe, monkeypatch, method):
    sides, baseline = cases(moe, lambda sent: quantized(sent, method), method), moe.predict(2, quantization=method)
    copied, read = [], PaddleTensor._read_bits
    monkeypatch.setattr(PaddleTensor, "on_host", False)
    monkeypatch.setattr(PaddleTensor, "_read_bits", lambda *given: copied.append((bits := read(*given)).size) or bits)

    def on_device(arrays):
        tensors = {key: paddle.to_tensor(array) for key, array in arrays.items()}
        fp8 = [key for key in tensors if f"{key}_scale_inv" in tensors]
        return tensors | {key: tensors[key].view(paddle.float8_e4m3fn) for key in fp8}

    assert_same_as_on_the_host(on_device, copied, baseline, *sides)
