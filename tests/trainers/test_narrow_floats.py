"""FP8 trainers whose weights or scales have one of safetensors' newer dtypes."""

import ml_dtypes
import numpy as np
import pytest
from sync.tiny_moe import TinyMoe

import snapshot
from snapshot.checkpoints.safetensors_writer import writing_safetensors

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(("weight", "scale"), [("float8_e4m3fnuz", "float32"), ("float8_e4m3fn", "float8_e8m0fnu")])
def test_the_weight_is_its_values_times_its_scale(tmp_path, weight, scale):
    tiny, path = TinyMoe(tmp_path), tmp_path / "fp8.safetensors"
    shape = tiny.export[DOWN].shape
    values = np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32)  # exact in either dtype
    scales = np.full([-(-length // 128) for length in shape], 0.25, np.float32)
    tensors = tiny.export | {
        DOWN: values.astype(getattr(ml_dtypes, weight)),
        f"{DOWN}_scale_inv": scales.astype(getattr(ml_dtypes, scale, scale)),
    }
    with writing_safetensors({path: {key: (one.shape, one.dtype.name) for key, one in tensors.items()}}) as (writer,):
        for key, array in tensors.items():
            writer.write(key, array)

    sent = dict(snapshot.plan(tiny.predict(1), path).apply(path, 0))
    np.testing.assert_array_equal(sent[DOWN].astype(np.float32), values.T / 4)
