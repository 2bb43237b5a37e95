"""One build of a real model, as it is handed from process to process."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from snapshot.core.manifest import Recipe


@dataclass(frozen=True)
class Job:
    engine: str
    recipe: Recipe
    folder: str  # absolute, with a config.json that the frameworks can read
    scratch: str  # removed by the process that the user started
    timeout: float
    deadline: float  # on the monotonic clock, which all processes of a machine share

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Job:
        fields = json.loads(path.read_text(encoding="utf-8"))
        return cls(**{**fields, "recipe": Recipe(**fields["recipe"])})
