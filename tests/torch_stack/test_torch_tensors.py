"""Real torch tensors. The expected bits are written out, or come from numpy."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
from reading import read_array, read_box
from sync.tiny_moe import TinyMoe

import snapshot
from snapshot import SnapshotError
from snapshot.weights.live import wrap

torch = pytest.importorskip("torch", reason="torch is not installed; it comes with the extra `vllm`")

ATTENTION = "model.layers.0.self_attn.{}_proj.weight"
EXPERTS = "model.layers.1.mlp.experts."
VALUES = np.arange(12, dtype="float32").reshape(3, 4)


def md5(array):
    return hashlib.md5(array.tobytes()).hexdigest()


def ties(model):
    return {key: one.same_as for key, one in snapshot.capture(model).parameters.items() if one.same_as}


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        ("bfloat16", np.array([[0x3F80, 0x4000], [0x3F00, 0]], "uint16")),
        ("float8_e4m3fn", np.array([[0x38, 0x40], [0x30, 0]], "int8")),
        ("float8_e5m2", np.array([[0x3C, 0x40], [0x38, 0]], "int8")),
        ("float16", np.array([[1, 2], [0.5, 0]], "float16")),
    ],
)
def test_a_parameter_of_any_dtype_gives_its_bits(dtype, bits):
    weight = torch.nn.Parameter(torch.tensor([[1, 2], [0.5, 0]]).to(getattr(torch, dtype)))
    np.testing.assert_array_equal(read_array(weight), bits, strict=True)
    np.testing.assert_array_equal(read_box(weight.T, ((0, 1), (0, 2))), bits.T[:1], strict=True)
    found = snapshot.capture({"w": weight, "t": weight.T, "scalar": weight[0, 1]}, digests=True).parameters
    assert (found["w"].shape, found["w"].dtype) == ((2, 2), dtype)
    assert [found[key].digest for key in ("w", "t", "scalar")] == [md5(bits), md5(bits.T), md5(bits[0, 1])]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties_survive_state_dict(device):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False, device=device) for name in "abc"})
    model["c"].weight = model["a"].weight
    assert ties(model) == {"c.weight": "a.weight"}


def test_other_views_of_one_storage_are_no_ties():
    flat = torch.zeros(4, 4)
    views = {"top": flat[:2], "bottom": flat[2:], "whole": flat, "turned": flat.T, "bits": flat.view(torch.int32)}
    assert ties(views | {"empty": torch.empty(0), "empty too": torch.empty(0), "top too": flat[:2]}) == {
        "top too": "top"
    }


def test_a_tensor_without_values_has_a_shape_and_no_digest():
    freed = torch.ones(2, 3)
    freed.untyped_storage().resize_(0)  # as FSDP and offloading do
    for tensor in (torch.empty(2, 3, device="meta"), freed):
        assert not wrap(tensor).has_values
        assert snapshot.capture({"w": tensor}).parameters["w"].shape == (2, 3)
        with pytest.raises(SnapshotError, match="has no values"):
            snapshot.capture({"w": tensor}, digests=True)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(SnapshotError, match="to_dense"):
        read_array(torch.eye(2).to_sparse())


def test_of_a_tensor_on_another_device_only_the_box_is_copied():
    copied = []

    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

        def cpu(self):
            copied.append(tuple(self.shape))
            return self.as_subclass(torch.Tensor)

    tensor = torch.from_numpy(VALUES).as_subclass(OnDevice)
    np.testing.assert_array_equal(read_box(tensor, ((1, 2), (2, 4))), [[6, 7]])
    assert copied == [(1, 2)]


def test_the_manifest_records_torchs_version(tmp_path):
    snapshot.capture(torch.nn.Linear(2, 2)).save(tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["provenance"]["versions"]["torch"] == torch.__version__


def test_the_library_does_not_import_torch():
    code = "import snapshot, numpy, sys; snapshot.capture({'w': numpy.ones(1)}, digests=True)"
    assert (
        subprocess.check_output([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"], text=True)
        == "False\n"
    )


@pytest.fixture
def mesh():
    """Rank 1 of 2, in torch's own process group that has no peers."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_its_local_part_with_a_placement(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    def spread(placement):
        return torch.nn.Parameter(DTensor.from_local(torch.tensor(VALUES), mesh, [placement]))

    model = torch.nn.ParameterDict({"columns": spread(Shard(1)), "whole": spread(Replicate())})
    model["tied"] = model["columns"]
    assert {key: tuple(one) for key, one in snapshot.capture(model, digests=True).parameters.items()} == {
        "columns": ((3, 4), "float32", "split:1", (3, 8), None, md5(VALUES)),
        "tied": ((3, 4), "float32", "split:1", (3, 8), "columns", md5(VALUES)),
        "whole": ((3, 4), "float32", "replicated", (3, 4), None, md5(VALUES)),
    }
    np.testing.assert_array_equal(read_box(model["columns"], ((2, 3), (0, 2))), [[8, 9]])
    with pytest.raises(SnapshotError, match=r"'w'.* placement Partial"):
        snapshot.capture({"w": spread(Partial())})


@pytest.fixture
def colocated(tmp_path):
    """A rollout model with [out, in] weights, and a trainer whose q, k and v are views of its fused tensor."""
    moe = TinyMoe(tmp_path)
    plan = snapshot.plan(moe.predict(1, load_choices="default"), moe.export)

    def on_torch(arrays):
        return {
            key: torch.from_numpy(array.astype("float32")).to(getattr(torch, array.dtype.name)) for key, array in arrays
        }

    trainer, rollout = on_torch(moe.export.items()), on_torch(plan.apply(moe.export, 0))
    fused, names = rollout[ATTENTION.format("qkv")], [ATTENTION.format(part) for part in "qkv"]
    trainer |= dict(zip(names, fused.split([len(trainer[name]) for name in names]), strict=True))
    return plan, rollout, trainer


def test_load_leaves_views_that_the_trainer_shares_with_the_rollout_model(colocated):
    plan, rollout, trainer = colocated
    right = {key: tensor.clone() for key, tensor in rollout.items()}
    rollout["model.norm.weight"].zero_()
    plan.load(rollout, trainer, 0)
    assert all(torch.equal(rollout[key], right[key]) for key in right)


def test_load_refuses_to_move_values_within_memory_that_the_trainer_shares(colocated):
    plan, rollout, trainer = colocated
    k, v = map(ATTENTION.format, "kv")
    with pytest.raises(SnapshotError, match=r"qkv_proj\.weight shares memory with the trainer's"):
        plan.load(rollout, trainer | {k: trainer[v], v: trainer[k]}, 0)


def test_load_does_not_write_an_expert_that_the_trainer_holds_as_a_view_of_the_stack(colocated):
    """torch refuses to copy a slice onto itself under other strides, and a write would spoil a pending backward."""
    plan, rollout, trainer = colocated
    stack, right = rollout[EXPERTS + "up_gate_proj_weight"], {key: tensor.clone() for key, tensor in rollout.items()}
    trainer[EXPERTS + "0.gate_proj.weight"] = stack[0, :128]
    stack[0, 128:] = 0
    loss = trainer[ATTENTION.format("q")].requires_grad_().square().sum()
    plan.load(rollout, trainer, 0)
    assert all(torch.equal(rollout[key], right[key]) for key in right)
    loss.backward()


class Wrapper(torch.Tensor):
    """It has no memory of its own, like the weights of torchao's float8 training."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        result = operation(*(one.inner if isinstance(one, cls) else one for one in args), **(kwargs or {}))
        return cls(result) if operation in (torch.ops.aten.detach.default, torch.ops.aten.slice.Tensor) else result


def test_load_reads_wrapper_subclasses_and_sees_the_memory_inside_them(colocated):
    plan, rollout, trainer = colocated
    right = {key: tensor.clone() for key, tensor in rollout.items()}
    trainer = {name: Wrapper(tensor) for name, tensor in trainer.items()}
    rollout["model.norm.weight"].zero_()
    plan.load(rollout, trainer, 0)
    assert all(torch.equal(rollout[key], right[key]) for key in right)
    k, v = map(ATTENTION.format, "kv")
    with pytest.raises(SnapshotError, match="shares memory with the trainer's"):
        plan.load(rollout, trainer | {k: trainer[v], v: trainer[k]}, 0)


@pytest.mark.parametrize("is_reordered", [False, True])
def test_tensors_that_were_made_in_inference_mode_are_read_and_written(is_reordered):
    from snapshot.weights.reordered import ReorderedTensor

    with torch.inference_mode():
        stack, source = torch.zeros(2, 4, 3), torch.tensor(VALUES)
    rows = [3, 2, 1, 0] if is_reordered else [0, 1, 2, 3]
    target = ReorderedTensor(stack, torch.tensor(rows)) if is_reordered else wrap(stack)
    target.write(((1, 2), (0, 4), (0, 3)), wrap(source), transpose=True, scale=2)
    assert stack.tolist() == [np.zeros((4, 3)).tolist(), (2 * VALUES.T)[rows].tolist()]


def test_load_refuses_to_write_a_wrapper_subclass_since_its_slice_may_be_a_copy(colocated):
    plan, rollout, trainer = colocated
    with pytest.raises(SnapshotError, match=r"model\.norm\.weight cannot be written"):
        plan.load(rollout | {"model.norm.weight": Wrapper(rollout["model.norm.weight"])}, trainer, 0)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(("value", "words"), [(-torch.nan, "contains NaN"), (-3.4e38, "overflow bfloat16")])
def test_load_finds_a_bad_value_on_the_host_and_as_on_a_device(colocated, on_host, value, words, monkeypatch):
    from snapshot.weights.torch import TorchTensor

    plan, rollout, trainer = colocated
    norm = trainer["model.norm.weight"].float()
    norm[-1] = value
    monkeypatch.setattr(TorchTensor, "on_host", on_host)
    with pytest.raises(SnapshotError, match=words):
        plan.load(rollout, trainer | {"model.norm.weight": norm}, 0)
