"""Do the mapping and the trainer have the same names?"""

from __future__ import annotations

from collections import defaultdict

from snapshot.core.findings import Finding, Outcome
from snapshot.core.manifest import Manifest, names_in
from snapshot.core.settings import Conventions
from snapshot.rules.missing_names import explain_missing

_NO_CAUSE = "the trainer has no tensor of that training name, and none like it"
_TIED_HEAD = (
    "the trainer has no `lm_head.weight`, as is usual with tied embeddings, but the rollout's head is a tensor of its "
    "own. Send it the embedding, and declare that as a rewrite of `lm_head`"
)


def check_names(manifest: Manifest, trainer: Manifest, conventions: Conventions) -> Outcome:
    wanted = _wanted_names(manifest, conventions)
    held = trainer.parameters.keys()
    fed = {key for key, names in wanted.items() if held >= names}
    rollout_ties, trainer_ties = manifest.union.ties(), trainer.union.ties()
    # A second name of a tensor needs no source, and no use, of its own.
    missing = {
        key: names - held
        for key, names in wanted.items()
        if key not in fed and fed.isdisjoint(rollout_ties.get(key, ()))
    }
    used = {name for names in wanted.values() for name in names if name in held}
    unnamed = [name for name in held if name not in used]
    unused = [name for name in unnamed if used.isdisjoint(trainer_ties.get(name, ()))]
    missing_names = {name for names in missing.values() for name in names}
    causes, suggested = explain_missing(missing_names, unnamed, some_found=bool(used))

    keys_by_cause: dict[str, list[str]] = defaultdict(list)
    for key, names in missing.items():
        for cause in sorted(
            {cause for name in names for cause in causes.get(name) or [_plain_cause(key, name, names, manifest)]}
        ):
            keys_by_cause[cause].append(key)
    widest_first = sorted(keys_by_cause.items(), key=lambda item: (-len(item[1]), item[0]))
    findings = [Finding("missing-in-trainer", tuple(keys), cause) for cause, keys in widest_first]
    findings += _unused([name for name in unused if name not in suggested], _unused_message(unused))
    findings += _unused([name for name in unused if name in suggested], "the trainer's side of the missing names")
    return Outcome(findings, compared=len(wanted), notices=_rewrite_notices(manifest, conventions))


def _wanted_names(manifest: Manifest, conventions: Conventions) -> dict[str, set[str]]:
    """For each mapped tensor, the trainer's names that any rank asks for."""
    wanted: dict[str, set[str]] = defaultdict(set)
    for key, names in {entry: None for view in manifest.views for entry in view.mapping.items()}:
        if names and key in manifest.union.parameters:
            wanted[key].update(map(conventions.trainer_name, names_in(names)))
    return wanted


def _plain_cause(key: str, name: str, missing: set[str], manifest: Manifest) -> str:
    recipe = manifest.provenance.recipe
    if name == "lm_head.weight" and recipe and recipe.config.get("tie_word_embeddings"):
        return _TIED_HEAD
    listed = len(names_in(manifest.mapping[key]))
    if len(missing) < listed:
        return f"the trainer lacks {len(missing)} of the {listed} listed names, such as `{min(missing)}`"
    return _NO_CAUSE


def _unused_message(unused: list[str]) -> str:
    message = "no rollout tensor is fed from these trainer tensors"
    if any("lora_" in name for name in unused):
        return f"{message}; merge LoRA adapters into their base weights before a sync"
    return message


def _unused(names: list[str], message: str) -> list[Finding]:
    return [Finding("unused-by-rollout", tuple(names), message)] if names else []


def _rewrite_notices(manifest: Manifest, conventions: Conventions) -> list[str]:
    if not conventions.rewrites:
        return []
    notices = []
    names = [name for value in manifest.mapping.values() for name in names_in(value)]
    for rewrite in conventions.rewrites:
        rewritten = list(map(Conventions(rewrites=(rewrite,)).trainer_name, names))
        count = sum(before != after for before, after in zip(names, rewritten, strict=True))
        effect = f"renames {count} training name(s)" if count else "matches no training name"
        notices.append(f"the declared rewrite `{rewrite.mapping}` -> `{rewrite.trainer}` {effect}")
        names = rewritten
    return notices
