"""The tracer on small loaders of our own, which do what vLLM's may: each is held against its own real run."""

from types import SimpleNamespace

import numpy as np
import pytest
from traced.real_load import UNTOUCHED, as_torch, random_weights, replayed

import snapshot
from snapshot.core.manifest import Parameter
from snapshot.engines.live import capture_model, with_trace

torch = pytest.importorskip("torch", reason="torch is not installed; scripts/test_vllm.sh runs this test")

FED = {"a": Parameter((4, 6), "float32"), "b": Parameter((4, 6), "float32")}


class Model(torch.nn.Module):
    def __init__(self, shape, load):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full(shape, UNTOUCHED), requires_grad=False)
        self.load = load

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(self, name, tensor)


def traced(model, fed=FED):
    from snapshot.engines.vllm.tracer import trace_loader

    return with_trace(capture_model(model), trace_loader(model, fed, "trainer"))


def only_a(load):
    return lambda model, name, tensor: load(model.weight.data, tensor) if name == "a" else None


UNDERSTOOD = {
    "transposed source": ((6, 4), only_a(lambda weight, a: weight.copy_(a.t()))),
    "transposed target": ((6, 4), only_a(lambda weight, a: weight.t().copy_(a))),
    "through temporaries": ((3, 2), only_a(lambda weight, a: weight.copy_(a[1:].t().contiguous()[3:].clone()[:, 1:]))),
    "reshaped": ((2, 2, 6), only_a(lambda weight, a: weight.copy_(a.view(2, 2, 6)))),
    "interleaved heads": (
        (4, 6),
        only_a(lambda weight, a: weight.view(2, 2, 6).copy_(a.view(2, 2, 6).transpose(0, 1))),
    ),
    "every other row": ((8, 6), lambda model, name, tensor: model.weight.data[int(name == "b") :: 2].copy_(tensor)),
    "broadcast": ((3, 6), only_a(lambda weight, a: weight.copy_(a[2]))),
    "cleared first": ((5, 6), only_a(lambda weight, a: weight.zero_()[:4].copy_(a))),
    "zeros for a bias": ((4, 6), only_a(lambda weight, a: weight.copy_(torch.zeros_like(a)))),
    "no padding to fill": ((4, 6), only_a(lambda weight, a: weight.copy_(a)[4:].fill_(1))),
    "the last write wins": ((4, 6), lambda model, name, tensor: model.weight.data.copy_(tensor)),
    "a stack": ((2, 4, 6), lambda model, name, tensor: model.weight.data[int(name == "a")].copy_(tensor)),
}


@pytest.mark.parametrize("case", UNDERSTOOD)
def test_what_is_understood_replays_as_it_runs(tmp_path, case):
    model, weights = Model(*UNDERSTOOD[case]), random_weights(FED)
    traced(model).save(tmp_path / "manifest.json")
    assert (model.weight == UNTOUCHED).all()

    model.load_weights((name, as_torch(array)) for name, array in weights.items())
    replay = replayed(snapshot.load(tmp_path / "manifest.json"), 0, weights)
    np.testing.assert_array_equal(replay["weight"], model.weight.numpy())


def replace_it(model, name, tensor):
    model.weight = torch.nn.Parameter(tensor)


def turn_it(model, name, tensor):
    model.weight.data = model.weight.data.copy_(tensor).t()


def flip_it(model, name, tensor):
    model.weight.data = model.weight.data.copy_(tensor).flip(0)


NOT_UNDERSTOOD = {
    "aten.mul": only_a(lambda weight, a: weight.copy_(a * 2)),
    "aten.neg_": only_a(lambda weight, a: weight.copy_(a.neg_())),
    "aten.add_": only_a(lambda weight, a: weight.copy_(a).add_(1)),
    "aten.exp": only_a(lambda weight, a: weight.copy_(weight.copy_(a).exp())),
    "aten.sub_": only_a(lambda weight, a: weight.copy_(torch.zeros_like(a).sub_(1))),
    "aten.cat": only_a(lambda weight, a: weight.copy_(torch.cat([a[2:], a[:2]]))),
    "aten.fill_": only_a(lambda weight, a: weight.fill_(1)),
    "aten._local_scalar_dense": only_a(lambda weight, a: weight.fill_(a[0, 0].item())),
    "a third dtype": only_a(lambda weight, a: weight.copy_(a.half())),
    "not passed to it": only_a(lambda weight, a: weight.copy_(torch.ones(4, 6))),
    "overlap in part": only_a(lambda weight, a: weight.copy_(a)[:2].zero_()),
    "replaces the tensor": replace_it,
    "the loader replaces": turn_it,
    "loader replaces the tensor": flip_it,
}


@pytest.mark.parametrize("cause", NOT_UNDERSTOOD)
def test_what_is_not_understood_is_never_a_pass(tmp_path, cause):
    model = Model((4, 6), NOT_UNDERSTOOD[cause])
    weight, address = model.weight, model.weight.data_ptr()
    traced(model, {"a": FED["a"]}).save(tmp_path / "manifest.json")
    assert model.weight is weight and (weight == UNTOUCHED).all()
    assert (weight.shape, weight.data_ptr()) == ((4, 6), address)

    report = snapshot.check(tmp_path / "manifest.json", allow_partial=True)
    assert report.exit_code == 2 and cause in str(report)
    assert snapshot.diff(tmp_path / "manifest.json", tmp_path / "manifest.json").exit_code == 2


@pytest.mark.parametrize(
    ("experts", "rows", "rules"), [(2, 6, []), (2, 5, ["partly-filled"]), (1, 6, ["partly-filled"])]
)
def test_only_the_padding_of_experts_may_stay_unwritten(experts, rows, rules):
    model = Model((2, 8, 4), lambda model, name, tensor: model.weight.data[:experts, :rows].copy_(tensor))
    model.moe_config = SimpleNamespace(
        hidden_dim=4,
        hidden_dim_unpadded=4,
        intermediate_size_per_partition=8,
        intermediate_size_per_partition_unpadded=6,
        tp_size=1,
        tp_rank=0,
    )
    report = snapshot.check(traced(model, {"a": Parameter((experts, rows, 4), "float32")}))
    assert [finding.rule for finding in report.findings] == rules


def test_a_loader_that_reads_ahead_is_blamed_for_the_right_names():
    class Eager(Model):
        def load_weights(self, weights):
            for name, tensor in list(weights):
                self.weight.data[int(name)].copy_(tensor)

    fed = {str(row): Parameter((5 if row in (2, 3, 7) else 6,), "float32") for row in range(9)}
    (trace,) = traced(Eager((9, 6), None), fed).traces

    assert sorted(trace.rejected) == ["2", "3", "7"]
    assert [copy.name for copy in trace.copies(0, "weight")] == ["0", "1", "4", "5", "6", "8"]
