"""The example MoE model with a random trainer."""

import json
import runpy

import ml_dtypes

import snapshot
from snapshot.cli.app import parse_command
from snapshot.core import progress
from support import ROOT

TINY = ROOT / "examples" / "tiny-moe"


class TinyMoe:
    """The example model, which is wide enough for wint8 and wint4 on two ranks. Its trainer is Hugging Face's form."""

    def __init__(self, folder, **fields):
        example = runpy.run_path(str(ROOT / "examples" / "make_trainer.py"))
        self.folder, self.checkpoint = folder, folder / "trainer"
        self.config = json.loads((TINY / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps(self.config))
        self.export = dict(example["random_weights"](example["headers"](self.config)))
        example["main"](folder, self.checkpoint)

    def predict(self, size, **settings):
        return snapshot.capture_path(self.folder, "predict", size, **settings)

    def manifest_file(self, size, **settings):
        self.predict(size, **settings).save(self.folder / "rollout.json")
        return self.folder / "rollout.json"


def command(monkeypatch, capsys, *arguments):
    """Runs the command in this process: its exit code, standard output and standard error."""
    monkeypatch.setattr("sys.argv", ["snapshot", *map(str, arguments)])
    with progress.shown():
        code = parse_command()()
    return code, *capsys.readouterr()


def paddle_loaded(path):
    """A file as the receiver's own call opens it, in numpy's true number dtypes."""
    import paddle

    tensors = paddle.load(str(path), safetensors=True)
    dtypes = {key: str(tensor.dtype).removeprefix("paddle.") for key, tensor in tensors.items()}
    return {key: tensors[key].numpy().view(getattr(ml_dtypes, dtype, dtype)) for key, dtype in dtypes.items()}


def exactly(tensors):
    return {key: (array.dtype.name, array.shape, array.tobytes()) for key, array in tensors.items()}
