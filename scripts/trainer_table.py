"""Each example model's predicted mapping against the installed PaddleFormers, as rows of a Markdown table."""

from importlib.metadata import version
from pathlib import Path

import snapshot

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "models"


def build_trainer(folder: Path) -> snapshot.Manifest:
    """Fused, as the mappings expect, wherever this PaddleFormers can fuse the family."""
    try:
        return snapshot.capture_path(folder, "paddleformers")
    except snapshot.SnapshotError as error:
        if "fuse_attention" not in str(error):
            raise
        return snapshot.capture_path(folder, "paddleformers", fuse_attention_qkv=False, fuse_attention_ffn=False)


def verdict(folder: Path) -> str:
    try:
        trainer = build_trainer(folder)
    except snapshot.SnapshotError as error:
        return f"not built: {str(error).splitlines()[0]}"
    report = snapshot.check(snapshot.capture_path(folder, "predict"), trainer)
    causes = [
        f"{finding.message.split('. Mend')[0].split('. Fuse')[0]} ({len(finding.keys)} keys)"
        for finding in report.findings
        if finding.level == "error"
    ]
    return "passes" if report.ok else f"fails: {'; '.join(causes)}"


if __name__ == "__main__":
    print(f"| Model | PaddleFormers {version('paddleformers')} |\n|---|---|")
    for example in sorted(EXAMPLES.iterdir()):
        print(f"| {example.name} | {verdict(example)} |", flush=True)
