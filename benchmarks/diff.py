"""`snapshot diff` beside a plain join and difflib, as whole processes. Run: python benchmarks/diff.py"""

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
RANKS = 256
DIFF = ("-m", "snapshot", "diff")

LOAD = """
import json, sys
old, new = ({entry["key"]: entry for entry in json.load(open(path))["entries"]} for path in sys.argv[1:])
"""
PLAIN_JOIN = f"""{LOAD}
changed = [key for key in old.keys() & new.keys() if old[key] != new[key]]
print(len(old.keys() - new.keys()), len(new.keys() - old.keys()), len(changed))
"""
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


def write_ranks(folder):
    """61 layers of 512 stacked experts on 256 ranks: alike, with one key on rank 0 only, and with a list for each."""

    def stacks(experts, *others):
        names = {
            f"layers.{layer}.experts.{part}": tuple(f"layers.{layer}.experts.{expert}.{part}" for expert in experts)
            for layer in range(61)
            for part in ("up", "down")
        } | {key: key for key in others}
        return View(dict.fromkeys(names, Parameter((2, 8, 8), "bfloat16", "split:0")), names)

    alike, lacking = stacks(range(2 * RANKS), "bias"), stacks(range(2 * RANKS))
    ranks = {
        "alike": [alike] * RANKS,
        "one-differs": [alike] + [lacking] * (RANKS - 1),
        "own-lists": [stacks((2 * rank, 2 * rank + 1), "bias") for rank in range(RANKS)],
    }
    for name, views in ranks.items():
        Manifest(views, ("shapes", "mapping"), Provenance("live")).save(folder / f"{name}.json")
    return [folder / f"{name}.json" for name in ranks]


def compare_ranks(folder, rounds=5):
    alike, one_differs, own_lists = write_ranks(folder)
    commands = {
        f"{RANKS} ranks that are alike": (0, *DIFF, alike, alike),
        "one key on rank 0 only": (1, *DIFF, alike, one_differs),
        "a list for each rank, unchanged": (0, *DIFF, own_lists, own_lists),
        "from one list to a list for each rank": (1, *DIFF, alike, own_lists),
    }
    uniform, one_key, unchanged, changed = in_turn(commands, rounds, turn_seconds=1)
    show("one key on rank 0 only, against ranks that are alike", one_key.seconds / uniform.seconds, at_most=2)
    show("to a list for each rank, against ranks that are alike", changed.seconds / uniform.seconds, at_most=2)
    # That file has an entry for each rank, and this tells reading it from comparing it.
    show("to a list for each rank, against those lists unchanged", changed.seconds / unchanged.seconds, at_most=2)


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
    pair = write_pair(folder / "small", 100)
    ours, harder, plain, large = in_turn(
        {
            "100,200 keys, a third renamed": (1, *DIFF, *pair),
            "the same, where the training names change too": (
                1,
                *DIFF,
                *write_pair(folder / "self", 100, self_mapped=True),
            ),
            "plain join": (0, "-c", PLAIN_JOIN, *pair),
            "1,002,000 keys, a third renamed": (1, *DIFF, *write_pair(folder / "large", 1000)),
        },
        rounds=5,
    )
    in_turn({f"difflib, stopped after {DIFFLIB_SECONDS} s at most": (0, "-c", DIFFLIB, *pair)}, rounds=1)
    show("against the plain join", ours.seconds / plain.seconds, at_most=1.5)
    show("the same, where the training names change too", harder.seconds / plain.seconds, at_most=2)
    show("a million keys against 100,200", large.seconds / ours.seconds, at_most=12)
    show("a million keys, peak MB", large.megabytes, at_most=2000)

    compare_ranks(folder)

    real = folder / "real.json"
    snapshot.capture_path(EXAMPLES / "qwen3-235b-a22b-fp8", "predict", 4).save(real)
    commands = {"Qwen3-235B-A22B, unchanged": (0, *DIFF, real, real), "an empty typer command": (0, "-c", EMPTY_TYPER)}
    same, empty = in_turn(commands, rounds=10, turn_seconds=0.5)
    show("against the empty command", same.seconds / empty.seconds, at_most=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
