"""`snapshot diff` beside a plain join, difflib and DeepDiff, as whole processes. Run: python benchmarks/diff.py"""

import sys
import tempfile
from pathlib import Path

from measure import process_cost, show

import snapshot
from snapshot.manifest import Manifest, Parameter, Provenance, View

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "models"
PARTS = [f"{name}.{kind}" for name in ("gate_proj", "up_proj", "down_proj") for kind in ("weight", "bias")]
EXPERTS = 167

LOAD = """
import json, sys
old, new = ({entry["key"]: entry for entry in json.load(open(path))["entries"]} for path in sys.argv[1:])
"""
PLAIN_JOIN = f"""{LOAD}
changed = [key for key in old.keys() & new.keys() if old[key] != new[key]]
print(len(old.keys() - new.keys()), len(new.keys() - old.keys()), len(changed))
"""
DEEPDIFF = f"from deepdiff import DeepDiff\n{LOAD}\nprint(DeepDiff(old, new))"
DIFFLIB_SECONDS = 30  # it is quadratic here, and would take many minutes
DIFFLIB = f"""
import difflib, signal, sys
signal.signal(signal.SIGALRM, lambda *_: sys.exit())
signal.alarm({DIFFLIB_SECONDS})
sys.stdout.writelines(difflib.unified_diff(*(open(path).readlines() for path in sys.argv[1:])))
"""
EMPTY_TYPER = "import typer\ndef main(): pass\ntyper.run(main)"


def write_pair(folder, layers, *, self_mapped=False):
    """Two manifests of 1,002 keys to a layer. A third are renamed, in two patterns."""
    paths = []
    for side, last in (("old", "down_proj"), ("new", "out.down_proj")):
        parameters, mapping = {}, {}
        for layer in range(layers):
            for expert in range(EXPERTS):
                for part in PARTS:
                    name = f"model.layers.{layer}.mlp.experts.{expert}.{part}"
                    key = name.replace("down_proj", last)
                    parameters[key] = Parameter((2048, 768) if part.endswith("weight") else (768,), "bfloat16")
                    mapping[key] = key if self_mapped else name
        paths.append(folder / f"{side}-{layers}.json")
        Manifest([View(parameters, mapping)], ("shapes", "mapping", "ties"), Provenance("live")).save(paths[-1])
    return paths


def report(name, cost):
    print(f"  {name}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
    return cost


def main(folder):
    print("100,200 keys, a third renamed")
    pair = write_pair(folder, 100)
    ours = report("snapshot diff", process_cost("-m", "snapshot", "diff", *pair, exit_code=1))
    plain = report("plain join", process_cost("-c", PLAIN_JOIN, *pair))
    show("against the plain join", ours.seconds / plain.seconds, at_most=2.5)
    if "--quick" not in sys.argv:
        report(f"difflib, stopped after {DIFFLIB_SECONDS} s at most", process_cost("-c", DIFFLIB, *pair, repeats=1))
        deep = report("DeepDiff", process_cost("-c", DEEPDIFF, *pair, repeats=1))
        show("times faster than DeepDiff", deep.seconds / ours.seconds, at_least=10)

    print("the same, where the training names change with the keys")
    pair = write_pair(folder, 100, self_mapped=True)
    harder = report("snapshot diff", process_cost("-m", "snapshot", "diff", *pair, exit_code=1))
    show("against the plain join", harder.seconds / plain.seconds, at_most=2.5)

    if "--quick" not in sys.argv:
        print("1,002,000 keys, a third renamed")
        pair = write_pair(folder, 1000)
        large = report("snapshot diff", process_cost("-m", "snapshot", "diff", *pair, exit_code=1, repeats=3))
        show("against 100,200 keys", large.seconds / ours.seconds, at_most=12)
        show("peak memory, MB", large.megabytes, at_most=2000)

    print("Qwen3-235B-A22B in FP8 at size 4, unchanged")
    real = folder / "real.json"
    snapshot.capture_path(EXAMPLES / "qwen3-235b-a22b-fp8", "predict", 4).save(real)
    same = report("snapshot diff", process_cost("-m", "snapshot", "diff", real, real, repeats=15))
    empty = report("empty typer command", process_cost("-c", EMPTY_TYPER, repeats=15))
    show("against the empty command", same.seconds / empty.seconds, at_most=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
