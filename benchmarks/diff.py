"""`snapshot diff` beside a plain join, difflib and DeepDiff, as whole processes. Run: python benchmarks/diff.py"""

import tempfile
import time
from pathlib import Path
from statistics import median_low

from measure import process_cost, show

import snapshot
from snapshot.core.manifest import Manifest, Parameter, Provenance, View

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
        paths.append(folder / f"{side}.json")
        Manifest([View(parameters, mapping)], ("shapes", "mapping", "ties"), Provenance("live")).save(paths[-1])
    return paths


def in_turn(commands, rounds, turn_seconds=5):
    """Each command's median time, and its memory. They take turns, so that a slow minute of the machine hits all."""
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, (exit_code, *arguments) in commands.items():
            turn_ends = time.monotonic() + turn_seconds
            while time.monotonic() < turn_ends:
                runs[name].append(process_cost(*arguments, repeats=1, exit_code=exit_code))
    costs = [median_low(runs[name]) for name in commands]
    for name, cost in zip(commands, costs, strict=True):
        print(f"{name}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
    return costs


def main(folder):
    diff = ("-m", "snapshot", "diff")
    pair = write_pair(folder / "small", 100)
    ours, harder, plain, deep, large = in_turn(
        {
            "100,200 keys, a third renamed": (1, *diff, *pair),
            "the same, where the training names change too": (
                1,
                *diff,
                *write_pair(folder / "self", 100, self_mapped=True),
            ),
            "plain join": (0, "-c", PLAIN_JOIN, *pair),
            "DeepDiff": (0, "-c", DEEPDIFF, *pair),
            "1,002,000 keys, a third renamed": (1, *diff, *write_pair(folder / "large", 1000)),
        },
        rounds=5,
    )
    in_turn({f"difflib, stopped after {DIFFLIB_SECONDS} s at most": (0, "-c", DIFFLIB, *pair)}, rounds=1)
    show("against the plain join", ours.seconds / plain.seconds, at_most=2.5)
    show("the same, where the training names change too", harder.seconds / plain.seconds, at_most=2.5)
    show("times as fast as DeepDiff", deep.seconds / ours.seconds, at_least=10)
    show("a million keys against 100,200", large.seconds / ours.seconds, at_most=12)
    show("a million keys, peak MB", large.megabytes, at_most=2000)

    real = folder / "real.json"
    snapshot.capture_path(EXAMPLES / "qwen3-235b-a22b-fp8", "predict", 4).save(real)
    commands = {"Qwen3-235B-A22B, unchanged": (0, *diff, real, real), "an empty typer command": (0, "-c", EMPTY_TYPER)}
    same, empty = in_turn(commands, rounds=10, turn_seconds=0.5)
    show("against the empty command", same.seconds / empty.seconds, at_most=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
