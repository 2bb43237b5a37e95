"""The example MoE model with a random trainer."""

import json
import runpy

import snapshot
from support import ROOT

TINY = ROOT / "examples" / "tiny-moe"


class TinyMoe:
    """The example model, which is wide enough for wint8 and wint4 on two ranks. Its trainer is Hugging Face's form."""

    def __init__(self, folder):
        example = runpy.run_path(str(ROOT / "examples" / "make_trainer.py"))
        self.folder, self.checkpoint = folder, folder / "trainer"
        self.config = json.loads((TINY / "config.json").read_text())
        self.export = dict(example["random_weights"](example["headers"](self.config)))
        example["main"](TINY, self.checkpoint)

    def predict(self, size, **settings):
        return snapshot.capture_path(TINY, "predict", size, **settings)

    def manifest_file(self, size, **settings):
        self.predict(size, **settings).save(self.folder / "rollout.json")
        return self.folder / "rollout.json"
