"""`snapshot check` on 256 ranks that differ, beside 256 that are alike. Run: python benchmarks/check_ranks.py"""

import sys
import tempfile
from pathlib import Path

from diff import RANKS, in_turn, write_ranks
from measure import show

import snapshot
from snapshot.core.manifest import Manifest, Parameter, Provenance, View, names_in

CHECK = ("-m", "snapshot", "check")


def write_trainer(rollout, path):
    """Every expert as a tensor of its own."""
    names = [name for value in snapshot.load(rollout).mapping.values() for name in names_in(value)]
    parameters = dict.fromkeys(names, Parameter((8, 8), "bfloat16")) | {
        "bias": Parameter((2 * RANKS, 8, 8), "bfloat16")
    }
    Manifest([View(parameters, {})], ("shapes",), Provenance("checkpoint")).save(path)
    return path


def main(folder, rounds):
    alike, one_differs, own_lists = write_ranks(folder)
    # No family describes these keys, so their shapes are only partly checked.
    with_trainer = ("--trainer", write_trainer(alike, folder / "trainer.json"), "--allow_partial")
    for what, options in (("alone", ()), ("with --trainer", with_trainer)):
        commands = {
            f"{what}, {RANKS} ranks that are alike": (0, *CHECK, alike, *options),
            f"{what}, one key on rank 0 only": (1, *CHECK, one_differs, *options),  # missing-on-rank
            f"{what}, a list for each rank": (0, *CHECK, own_lists, *options),
        }
        uniform, *others = in_turn(commands, rounds, turn_seconds=0.5)
        for name, cost in zip(list(commands)[1:], others, strict=True):
            show(f"{name}, against ranks that are alike", cost.seconds / uniform.seconds, at_most=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), rounds=int(sys.argv[1]) if sys.argv[1:] else 5)
