"""One model's layout while a family describes it."""

from __future__ import annotations

from dataclasses import replace

from snapshot.core.manifest import Recipe
from snapshot.core.roles import Role
from snapshot.engines.fastdeploy.predictor.config import MAX_LAYERS, Config, is_torch_format
from snapshot.engines.fastdeploy.predictor.options import read_options
from snapshot.engines.fastdeploy.predictor.quantization import choose_scheme
from snapshot.engines.fastdeploy.predictor.variables import forces_old_loader, forces_torch_format


class Layout:
    """The facts that all blocks share, and the roles that they have added so far."""

    def __init__(self, recipe: Recipe) -> None:
        self.roles: dict[str, Role] = {}
        self.notes: list[str] = []
        self.config = config = Config.of_model(recipe.config)
        self.options = read_options(recipe.settings)
        self.size = self.options.tensor_parallel_size
        self.hidden = config.integer("hidden_size")
        self.layers = _layer_count(config)
        # Torch-format matrices are created as [out, in], and only the v1 loader turns them back.
        torch_format = is_torch_format(config) or forces_torch_format(recipe.environment)
        old_loader = self.options.load_choices == "default" or forces_old_loader(recipe.environment)
        self._out_in = torch_format and old_loader
        is_ernie = (recipe.architecture or "").startswith("Ernie")
        self._scheme = choose_scheme(config, self.options.quantization, is_ernie=is_ernie, notes=self.notes)

    def add(self, key: str, role: Role) -> None:
        """A tensor that is stored as it is described."""
        self.roles[key] = role if role.dtype else replace(role, dtype=self.options.dtype)

    def add_matrix(self, key: str, role: Role) -> None:
        """A weight of FastDeploy's own linear or expert layers, which the format and the quantization act on."""
        role = replace(role, dtype=role.dtype or self.options.dtype, transposed=self._out_in)
        method = self._scheme.method_for(key, role)
        self.roles.update(self._scheme.store(key, role, method) if method else {key: role})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _layer_count(config: Config) -> int:
    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    tail = config.get("remove_tail_layer")
    if tail is None or isinstance(tail, bool):
        removed = int(bool(tail))
    else:
        removed = config.integer("remove_tail_layer", least=0)
    if removed >= layers:
        raise config.error("remove_tail_layer", f"leaves none of the {layers} layers")
    return layers - removed
