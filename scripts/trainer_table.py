"""Each example's predicted mapping against the training model of the same config, as rows of a Markdown table.

`trainer_table.py` builds the models with PaddleFormers, and `trainer_table.py transformers` on torch's meta device.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import snapshot

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "models"


def with_paddleformers(folder: Path):
    """Fused, as the mappings expect, wherever this PaddleFormers can fuse the family."""
    try:
        return snapshot.capture_path(folder, "paddleformers")
    except snapshot.SnapshotError as error:
        if "fuse_attention" not in str(error):
            raise
        return snapshot.capture_path(folder, "paddleformers", fuse_attention_qkv=False, fuse_attention_ffn=False)


def with_transformers(folder: Path):
    import torch
    import transformers

    fields = json.loads((folder / "config.json").read_text())
    fields.pop("quantization_config", None)
    builder = (
        transformers.AutoModelForImageTextToText if "vision_config" in fields else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        return builder.from_config(transformers.AutoConfig.for_model(**fields), dtype=torch.bfloat16)


def verdict(report) -> str:
    causes = [
        f"{finding.message.split('. ')[0]} ({len(finding.keys)} keys)"
        for finding in report.findings
        if finding.level == "error"
    ]
    return "passes" if report.ok else f"fails: {'; '.join(causes or report.undecided)}"


def row(folder: Path, build) -> list[str]:
    try:
        trainer = build(folder)
    except Exception as error:  # each library has errors of its own
        return [f"not built: {str(error).splitlines()[0][:100]}", ""]
    manifest = snapshot.capture_path(folder, "predict")
    return [verdict(snapshot.check(manifest, trainer, trainer_format=form)) for form in (None, "auto")]


if __name__ == "__main__":
    library = sys.argv[1] if sys.argv[1:] else "paddleformers"
    build = {"paddleformers": with_paddleformers, "transformers": with_transformers}[library]
    print(f"| Model | {library} {version(library)}, literal | auto |\n|---|---|---|")
    for example in sorted(EXAMPLES.iterdir()):
        if example.is_dir():
            print(f"| {' | '.join([example.name, *row(example, build)])} |", flush=True)
