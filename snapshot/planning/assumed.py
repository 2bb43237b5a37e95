"""The plan of a manifest without a trainer, which is taken to hold just what the manifest asks for."""

from __future__ import annotations

from dataclasses import replace

from snapshot.core.manifest import Manifest, swap_last_axes
from snapshot.core.settings import Conventions, Settings
from snapshot.core.shards import TensorMeta, unsharded
from snapshot.core.specs import rank_shape
from snapshot.planning.from_specs import plan_from_specs
from snapshot.planning.from_trace import plan_from_trace
from snapshot.planning.key_specs import specs_of_keys
from snapshot.planning.plan import Plan
from snapshot.trainers.detection import check_format_name
from snapshot.trainers.ernie import is_ernie_vl
from snapshot.trainers.formats import FORMATS, FormatHints, Locator
from snapshot.trainers.naming import TrainerNames
from snapshot.trainers.trainer import Trainer


def assumed_plan(manifest: Manifest, settings: Settings) -> Plan:
    """Unless another format is declared, the trainer is the one that FastDeploy's mappings are written for.

    A key that has no parameter spec, and that no loader was seen to fill, has no target.
    """
    check_format_name(settings.trainer.format)
    if manifest.traces:
        fed = {name: unsharded(one.shape or (), one.dtype or "") for name, one in manifest.traces[0].fed.items()}
        return plan_from_trace(manifest, Trainer(fed), {}, Conventions(), translates=False)
    key_specs = specs_of_keys(manifest, settings)
    specs = {key: spec for key, spec in key_specs.specs.items() if key in manifest.variants}
    hints = FormatHints(ernie_vl=is_ernie_vl(specs))
    form = FORMATS.get(settings.trainer.format or "", FORMATS["paddleformers"])
    tensors: dict[str, TensorMeta] = {}
    locator = Locator(replace(form, translates=False), settings.trainer, tensors, TrainerNames(()), hints)
    for key, spec in specs.items():
        shape, expected = manifest.parameters[key].shape, rank_shape(spec, key_specs.size)
        if (
            spec.kind not in ("plain", "scale")
            and not spec.quantization
            and shape == swap_last_axes(expected) != expected
        ):
            specs[key] = spec = replace(spec, transposed=not spec.transposed)  # a fault, but a sender must obey
        for names in {variant.names for variant in manifest.variants[key] if variant.names and spec.kind != "scale"}:
            layout = locator.layout_of(names, spec)
            stack = () if layout.slots is None else (len(layout.slots),)
            dtype = "float32" if spec.quantization else manifest.parameters[key].dtype or ""
            meta = unsharded((*stack, *spec.full_shape[:: -1 if layout.out_in else 1]), dtype)
            tensors.update(dict.fromkeys(layout.all_names(), meta))
    return plan_from_specs(manifest, Trainer(tensors), {}, key_specs._replace(specs=specs), locator, keys=specs)
