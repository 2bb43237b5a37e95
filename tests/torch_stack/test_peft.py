"""Real peft models, live and from their files. A right sync is what peft's own `merge_and_unload()` gives."""

import copy
import json

import numpy as np
import pytest
from rules.values.tiny_models import BFLOAT16
from sync.tiny_moe import command
from trainers.published import KV_HEADS, Published, converted, fused, in_out, make_plan

import snapshot
from support import ROOT, keys_by_rule

torch = pytest.importorskip("torch", reason="torch is not installed; it comes with the extra `vllm`")
peft = pytest.importorskip("peft", reason="peft is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

pytestmark = pytest.mark.filterwarnings("ignore")
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
UNMERGED = {"trainer": {"lora_merged": False, "lora_scaling": 1.5}}


def as_published(model):
    """Its tensors as numpy arrays, with a matrix for each expert's gate, up and down."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        array = tensor.float().numpy().astype(BFLOAT16 if tensor.dtype == torch.bfloat16 else "float32")
        experts, _, stack = name.rpartition(".")
        if array.ndim < 3:
            tensors[name] = array
        for expert, matrix in enumerate(array if array.ndim == 3 else ()):
            parts = ("gate", "up") if stack == "gate_up_proj" else ("down",)
            for part, values in zip(parts, np.split(matrix, len(parts)), strict=True):
                tensors[f"{experts}.{expert}.{part}_proj.weight"] = values
    return tensors


class Run:
    """A base model, its checkpoint, a rollout model's manifest, and a sender that knows nothing of adapters."""

    def __init__(self, config, manifest, sync, folder):
        torch.manual_seed(0)
        self.manifest, self.sync, self.folder = manifest, sync, folder
        fields = {key: value for key, value in config.items() if key not in ("torch_dtype", "model_type")}
        kind = getattr(transformers, config["architectures"][0])
        self.base = kind(kind.config_class(**fields)).bfloat16()
        for parameter in self.base.parameters():
            parameter.data.normal_(0, 0.02)
        self.frozen, self.checkpoint = as_published(self.base), folder / "base"
        self.base.save_pretrained(self.checkpoint)

    def trained(self, names=("default",), **config):
        def lora():
            return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **copy.deepcopy(config)})

        model = peft.get_peft_model(copy.deepcopy(self.base), lora(), adapter_name=names[0])
        for name in names[1:]:
            model.add_adapter(name, lora())
        model.base_model.set_adapter(list(names))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(0, 0.05)
        return model

    def saved(self, model, name="adapter"):
        model.save_pretrained(self.folder / name)
        return self.folder / name

    def both_ways(self, model):
        return [{"trainer": model}, {"trainer": self.checkpoint, "adapter": self.saved(model)}]

    def check(self, weights, **given):
        return snapshot.check(self.manifest, sent=self.sync(weights), values=True, **given)

    def assert_passes(self, weights, **given):
        report = self.check(weights, **given)
        assert report.ok, str(report)

    def wrong_keys(self, weights, **given):
        report = self.check(weights, **given)
        assert report.exit_code == 1, str(report)
        return keys_by_rule(report)["values-differ"]


def merged(model):
    return as_published(copy.deepcopy(model).merge_and_unload())


def fastdeploy(folder, family="qwen3_moe", **fields):
    model = Published(family, folder, head_dim=4, num_experts_per_tok=2, **fields)
    manifest = model.manifest()
    return Run(model.config, manifest, lambda weights: model.sync(manifest, weights), folder)


def vllm(folder, name="glm"):
    manifest = snapshot.load(ROOT / "tests" / "project" / "format_2" / f"{name}.json")
    return Run(manifest.recipe.config, manifest, lambda weights: converted(make_plan(manifest, weights)), folder)


def with_square_stacks(folder):
    return fastdeploy(folder, moe_intermediate_size=16)


@pytest.fixture(params=[fastdeploy, vllm])
def run(request, tmp_path):
    return request.param(tmp_path)


@pytest.fixture
def dense(tmp_path):
    return fastdeploy(tmp_path, "qwen3")


@pytest.mark.parametrize("make", [fastdeploy, with_square_stacks, vllm])
@pytest.mark.parametrize("targets", ["all-linear", USUAL])
def test_adapters_on_stacked_experts(make, targets, tmp_path):
    run = make(tmp_path)
    model = run.trained(target_modules=targets)
    assert "gate_up_proj" in model.peft_config["default"].target_parameters
    right = merged(model)
    skipped = right | {name: array for name, array in run.frozen.items() if ".experts." in name}
    for given in run.both_ways(model):
        run.assert_passes(right, **given)
        assert run.wrong_keys(skipped, **given) == {key for key in run.manifest.parameters if is_stack(run, key)}
        assert "frozen base" in str(run.check(skipped, **given))


def is_stack(run, key):
    return len(run.manifest.parameters[key].shape) == 3


def test_one_expert_that_was_skipped_is_named(run):
    model = run.trained(target_modules=USUAL)
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    for given in run.both_ways(model):
        report = run.check(merged(model) | {name: run.frozen[name]}, **given)
        assert report.exit_code == 1
        assert "expert 2 on ranks" in str(report)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"], "r": 1},
        {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"gate.weight": 20}},
    ],
)
def test_single_parameters_and_their_own_scalings(run, config):
    model = run.trained(**config)
    for given in run.both_ways(model):
        run.assert_passes(merged(model), **given)
        assert run.wrong_keys(run.frozen, **given)


def test_a_plan_gives_pefts_merge(run):
    model = run.trained(target_modules="all-linear", modules_to_save=["lm_head"])
    for given in run.both_ways(model):
        sent = converted(make_plan(run.manifest, given["trainer"], adapter=given.get("adapter")), given["trainer"])
        for ours, theirs in zip(sent, run.sync(merged(model)), strict=True):
            for key, array in theirs.items():  # peft rounds the product before it adds it
                np.testing.assert_allclose(ours[key].astype("float32"), array.astype("float32"), 2**-7, 2**-12)


def test_a_stacked_adapter_over_other_layouts_of_the_base(tmp_path):
    run = fastdeploy(tmp_path)
    model = run.trained(target_modules="all-linear")
    for base in (run.base, fused(in_out(run.frozen), KV_HEADS)):
        run.assert_passes(merged(model), trainer=base, adapter=run.saved(model))


def test_a_file_that_lacks_a_layers_experts_is_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    run = fastdeploy(tmp_path)
    file = run.saved(run.trained(target_modules=USUAL)) / "adapter_model.safetensors"
    save_file({name: one for name, one in load_file(file).items() if ".1.mlp.experts.lora" not in name}, file)
    with pytest.raises(snapshot.SnapshotError, match=r"no adapter, such as model\.layers\.1\.mlp\.experts\.down_proj"):
        run.check(run.frozen, trainer=run.checkpoint, adapter=file)


def test_targets_that_met_no_expert_because_they_were_stacked(run):
    """As peft leaves them for a model type that it does not convert."""
    model = run.trained(target_modules=["q_proj"])
    file = run.saved(model) / "adapter_config.json"
    targets = {"target_modules": ["q_proj", "up_proj"], "exclude_modules": ["0.mlp.up_proj", "shared_experts.up_proj"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | targets))
    report = run.check(merged(model), trainer=run.checkpoint, adapter=file.parent)
    assert report.ok, str(report)
    assert "assumed to be frozen" in " ".join(report.notices)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}, "lm_head.weight"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "gate"]}, "model.layers.1.mlp.gate.weight"),
        ({"target_modules": ["lm_head"]}, "lm_head.weight"),
        ({"target_modules": ["lm_head", "embed_tokens"]}, "model.embed_tokens.weight"),
    ],
)
def test_saved_modules_and_adapters_on_the_head_and_the_embedding(run, config, name):
    model = run.trained(**config)
    for given in run.both_ways(model):
        run.assert_passes(merged(model), **given)
        assert len(run.wrong_keys(merged(model) | {name: run.frozen[name]}, **given)) == 1
    assert snapshot.check(run.manifest, run.checkpoint, adapter=run.saved(model), trainer_format="auto").ok
    run.assert_passes(merged(model), trainer=model.state_dict(), settings=UNMERGED)
    with model.disable_adapter():
        run.assert_passes(run.frozen, trainer=model)


def test_trained_biases(tmp_path):
    run = vllm(tmp_path)
    model = run.trained(target_modules=["q_proj"], bias="lora_only")
    biases = {name: array for name, array in run.frozen.items() if name.endswith(".bias")}
    for given in run.both_ways(model):
        run.assert_passes(merged(model), **given)
        assert all(key.endswith("bias") for key in run.wrong_keys(merged(model) | biases, **given))


def test_an_adapters_file_in_the_folder_of_its_base(dense):
    model = dense.trained(target_modules=["q_proj"], modules_to_save=["norm"])
    folder = dense.saved(model, "base")
    dense.assert_passes(merged(model), trainer=folder)
    assert dense.wrong_keys(merged(model) | {"model.norm.weight": dense.frozen["model.norm.weight"]}, trainer=folder)


def test_a_saved_module_does_not_go_over_a_transposed_base(dense):
    adapter = dense.saved(dense.trained(target_modules=["q_proj"], modules_to_save=["o_proj"]))
    with pytest.raises(snapshot.SnapshotError, match=r"o_proj.weight as \[out, in\]"):
        dense.check(dense.frozen, trainer=in_out(dense.frozen), adapter=adapter)


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_a_tied_model(tmp_path, module):
    run = vllm(tmp_path, "qwen2")
    for given in run.both_ways(run.trained(target_modules=[module])):
        with pytest.raises(snapshot.SnapshotError, match="ties its head"):
            run.check(run.frozen, **given)
    # peft's copy unties the two, so a rollout model with one tensor for both is never the trained one.
    model = run.trained(target_modules=["q_proj"], modules_to_save=[module])
    for given in run.both_ways(model):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tied = dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), merged(model)[name])
            assert run.check(merged(model) | tied, **given).exit_code == 1
    model = run.trained(target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    for given in run.both_ways(model):
        run.assert_passes(merged(model), **given)


def test_several_active_adapters_are_each_rounded(run):
    model = run.trained(("default", "second", "third"), target_modules=USUAL)
    folder = run.saved(model)
    files = [folder / "adapter_model.safetensors", folder / "second", folder / "third"]
    for given in ({"trainer": model}, {"trainer": run.checkpoint, "adapter": files}):
        for order in (["default", "second", "third"], ["third", "default", "second"]):
            run.assert_passes(as_published(copy.deepcopy(model).merge_and_unload(adapter_names=order)), **given)
        without_one = as_published(copy.deepcopy(model).merge_and_unload(adapter_names=["default", "third"]))
        right, wrong = (run.sync(weights)[0] for weights in (merged(model), without_one))
        assert run.wrong_keys(without_one, **given) == {key for key in right if (right[key] != wrong[key]).any()}


def test_an_adapter_in_a_subfolder(dense, monkeypatch, capsys):
    model = dense.trained(["policy"], target_modules=["q_proj"])
    base, right = {"trainer": dense.checkpoint}, merged(model)
    dense.assert_passes(right, adapter=dense.saved(model, "alone"), **base)
    model.add_adapter("default", peft.LoraConfig(target_modules=["q_proj"]))  # untrained, so it adds nothing
    folder = dense.saved(model, "both")
    with pytest.raises(snapshot.SnapshotError, match=r"2 adapters.*adapter_model.safetensors, .*policy"):
        dense.check(dense.frozen, adapter=folder, **base)
    dense.assert_passes(right, adapter=folder / "policy", **base)
    assert dense.wrong_keys(dense.frozen, adapter=folder / "policy", **base)

    monkeypatch.chdir(dense.folder)
    dense.manifest.save("rollout.json")
    words = ["rollout.json", "--trainer", "base", "--adapter", "both/policy"]
    both = [*words, "--adapter", "both/adapter_model.safetensors"]
    assert command(monkeypatch, capsys, "convert", *both, "-o", "sent")[0] == 0
    assert command(monkeypatch, capsys, "check", *words, "--sent", "sent", "--values")[0] == 0
    with pytest.raises(snapshot.SnapshotError, match="given twice"):
        command(monkeypatch, capsys, "plan", *words, *words[-2:])

    dense.saved(model, "alone/checkpoint-5")  # an earlier step is not another adapter
    dense.assert_passes(right, adapter=dense.folder / "alone", **base)
    for name in ("policy", "default"):
        model.save_pretrained(dense.checkpoint, selected_adapters=[name])
        with pytest.raises(snapshot.SnapshotError, match="also contains the adapter policy"):
            dense.check(dense.frozen, **base)


@pytest.mark.parametrize(
    ("config", "name", "tensor"),
    [
        (lambda **on: peft.LoraConfig(r=4, kasa_config=peft.KasaConfig(), **on), "kasa", "lora_diag"),
        (lambda **on: peft.BOFTConfig(boft_block_size=4, **on), "BOFT", "boft_"),
        (lambda **on: peft.HRAConfig(**on), "HRA", "hra_u"),
        (lambda **on: peft.HiraConfig(r=4, **on), "HIRA", "hira_"),
        (lambda **on: peft.MissConfig(r=4, **on), "MISS", "miss_"),
    ],
)
def test_another_tuner_is_refused_by_name(dense, config, name, tensor):
    model = peft.get_peft_model(copy.deepcopy(dense.base), config(target_modules=["o_proj"]))
    wrapper = torch.nn.Module()
    wrapper.module = model  # as DistributedDataParallel has it
    for given in (*dense.both_ways(model), {"trainer": wrapper}):
        with pytest.raises(snapshot.SnapshotError, match=name):
            dense.check(dense.frozen, allow_partial=True, **given)
    with pytest.raises(snapshot.SnapshotError, match=tensor):
        dense.check(dense.frozen, trainer=model.state_dict(), settings=UNMERGED)
    unloaded = model.merge_and_unload()
    dense.assert_passes(as_published(unloaded), trainer=unloaded)
