"""Runs tiny PaddleFormers models, and saves their logits and their weights: as held, and as exported.

Run as a script, so that PaddleFormers' logging and global state stay out of the tests' process.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM


def run(folder):
    config = AutoConfig.from_pretrained(str(folder), fuse_attention_qkv=True, fuse_attention_ffn=True)
    config.dtype = "float32"
    model = AutoModelForCausalLM.from_config(config, dtype="float32")
    model.eval()
    random = np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        # Large enough that each tensor shapes the logits, and such that the rollout's bfloat16 holds them exactly.
        values = random.normal(1 if "norm" in key else 0, 0.15, tensor.shape).astype("float32")
        tensor.set_value(paddle.to_tensor(values).astype("bfloat16").astype(tensor.dtype))
    tokens = random.permutation(config.vocab_size)
    with paddle.no_grad():
        logits = model(paddle.to_tensor(tokens[None]), return_dict=True).logits
    np.savez(folder / "run.npz", tokens=tokens, logits=logits.numpy()[0])
    paddle.save(model.state_dict(), str(folder / "trainer.pdparams"))
    model.save_pretrained(str(folder / "export"), save_checkpoint_format="flex_checkpoint")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        run(Path(argument))
