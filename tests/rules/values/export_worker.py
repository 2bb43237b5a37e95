"""Builds tiny PaddleFormers models and saves each twice: as it is, and through its own Hugging Face export.

Run as a script, so that PaddleFormers' logging and global state stay out of the tests' process.
"""

import sys
from pathlib import Path


def export(folder):
    import numpy as np
    import paddle
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(str(folder), fuse_attention_qkv=True, fuse_attention_ffn=True)
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    random = np.random.default_rng(0)
    for tensor in model.state_dict().values():
        # Biases and norms start as constants, which would hide a wrong order. The export casts routers to bfloat16.
        values = paddle.to_tensor(random.normal(0, 0.02, tensor.shape).astype("float32"))
        tensor.set_value(values.astype("bfloat16").astype(tensor.dtype))
    paddle.save(model.state_dict(), str(folder / "trainer.pdparams"))
    model.save_pretrained(str(folder / "export"), save_checkpoint_format="flex_checkpoint")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        export(Path(argument))
