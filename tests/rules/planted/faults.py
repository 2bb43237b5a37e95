"""A sync job that is right, and the ways to spoil it. Each may return keys, of which the report must name one."""

import re
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import numpy as np

from snapshot.core.manifest import Manifest, View

VALUE_RULES = ["values-differ", "halves-swapped", "qkv-order", "experts-permuted", "transposed", "wrong-shard"]


class Job:
    """Its tensors are shared with other jobs, so a fault replaces them and never writes to them."""

    def __init__(self, healthy, dice, *, exported_trainer=False, as_checkpoint=False):
        self.model, self.earlier, self.predicted = healthy.model, healthy.earlier, healthy.manifest
        self.pick, self.dice = dice.pick, dice
        self.rank = dice.randrange(self.model.size)  # where a fault of one rank goes
        self.parameters, self.mapping = dict(self.predicted.parameters), dict(self.predicted.mapping)
        self.lacking = set()  # keys that this rank alone lacks
        self.exported_trainer, self.as_checkpoint = exported_trainer, as_checkpoint
        self.trainer = dict(self.model.export if exported_trainer else self.model.trainer)
        self.sent = [dict(tensors) for tensors in healthy.sent]
        self.received = dict(self.model.export) if as_checkpoint else self.sent[self.rank]
        self.pickled = False
        self.settings = {}

    def manifest(self):
        views = [View(self.parameters, self.mapping)] * self.model.size
        if self.lacking:
            views[self.rank] = View({k: v for k, v in self.parameters.items() if k not in self.lacking}, self.mapping)
        return Manifest(views, self.predicted.holds, self.predicted.provenance, self.predicted.recipe)

    def mapped(self, pattern=""):
        """The keys that have a tensor and a training name."""
        return [key for key in self.parameters if key in self.mapping and re.search(pattern, key)]

    def stacks(self):
        return [key for key in self.mapped() if isinstance(self.mapping[key], tuple)]

    def names(self, pattern=""):
        return [name for name in self.trainer if re.search(pattern, name)]

    def twins(self, keys):
        """Two keys whose tensors nothing but the name tells apart."""
        pairs = permutations(keys, 2)
        return self.pick(pair for pair in pairs if self.parameters[pair[0]] == self.parameters[pair[1]])

    def remove(self, keys):
        for key in [key for key in self.parameters if key.startswith(tuple(keys))]:  # scales go with their weights
            del self.parameters[key]
            self.mapping.pop(key, None)
            for tensors in self.sent:
                del tensors[key]

    def unquantized(self, pattern=""):
        """What the rank, or its loader, should get."""
        if self.as_checkpoint:
            tensors = self.model.export
        else:
            tensors = {key: parts[self.rank] for key, parts in self.model.parts.items()}
        return {key: array for key, array in tensors.items() if re.search(pattern, key)}

    def spoil(self, pattern, change, where=lambda array: True):
        key, array = self.pick(item for item in self.unquantized(pattern).items() if where(item[1]))
        return self.send(key, change(array))

    def send(self, key, array):
        if self.as_checkpoint:
            self.received[key] = array
            return None  # the report names rollout keys
        self.received |= self.model.stored(key, array)
        return [key]


class Fault(NamedTuple):
    name: str
    plant: Callable
    rules: list  # one of these must report it; with none, the check must say that it could not tell
    rules_of_loader: list | None  # the same under load_weights; None where a checkpoint cannot have the fault
    needs_ranks: bool  # one rank's manifest cannot show it


FAULTS = []


def fault(rules, *, loader=True, needs_ranks=False):
    def register(plant):
        of_loader = rules.split() if loader is True else loader.split() if loader else None
        FAULTS.append(Fault(plant.__name__, plant, rules.split(), of_loader, needs_ranks))
        return plant

    return register


def _without_indices(key):
    return re.sub(r"\.\d+\.", ".", key)


# In the mapping, and the rollout model


@fault("unmapped-parameter")
def a_key_without_a_name(job):
    del job.mapping[key := job.pick(job.mapped())]
    return [key]


@fault("missing-in-trainer")
def a_misspelled_name(job):
    key = job.pick(key for key in job.mapped() if key not in job.stacks())
    job.mapping[key] += "s"
    return [key]


@fault("left-behind")
def two_keys_fed_from_one(job):
    key, other = job.twins(job.mapped())
    job.mapping[key] = job.mapping[other]


@fault("left-behind")
def the_head_fed_from_the_embedding(job):
    job.mapping["lm_head.linear.weight"] = job.mapping[job.pick(job.mapped("embed_tokens"))]
    return ["lm_head.weight"]


@fault("crossed-names layer-mismatch")
def any_two_names_crossed(job):
    key, other = job.twins(job.mapped())
    job.mapping[key], job.mapping[other] = job.mapping[other], job.mapping[key]
    return [key, other]


@fault("crossed-names")
def two_names_crossed_in_every_layer(job):
    one, other = job.pick(
        pair
        for pair in [("input_l", "post_attention_l"), (".q_norm", ".k_norm"), ("norm1", "norm2"), ("text_", "image_")]
        if job.mapped(re.escape(pair[0]))
    )
    keys = job.mapped(re.escape(one))
    for key in keys:
        twin = key.replace(one, other)
        job.mapping[key], job.mapping[twin] = job.mapping[twin], job.mapping[key]
    return keys


@fault("crossed-names")
def the_head_and_the_embedding_crossed(job):
    key, other = job.mapped("embed_tokens|lm_head")
    job.mapping[key], job.mapping[other] = job.mapping[other], job.mapping[key]
    return [key, other]


@fault("layer-mismatch")
def two_layers_crossed(job):
    keys = job.mapped(r"layers\.1\.")
    for key in keys:
        twin = key.replace("layers.1.", "layers.2.")
        job.mapping[key], job.mapping[twin] = job.mapping[twin], job.mapping[key]
    return keys + [key.replace("layers.1.", "layers.2.") for key in keys]


@fault("left-behind")
def one_tensor_for_two_that_are_trained_apart(job):
    first, second = sorted(job.twins(job.mapped("norm")))
    job.parameters[second] = job.parameters[second]._replace(same_as=first)


@fault("duplicate-source")
def an_expert_listed_twice(job):
    names = list(job.mapping[key := job.pick(job.stacks())])
    place = job.dice.randrange(1, len(names))
    names[place] = names[place - 1]
    job.mapping[key] = tuple(names)
    return [key]


@fault("expert-order")
def experts_listed_out_of_order(job):
    key = job.pick(job.stacks())
    job.mapping[key] = job.pick(list(permutations(job.mapping[key]))[1:])
    return [key]


@fault("expert-gap", needs_ranks=True)
def an_expert_not_listed(job):
    key = job.pick(job.stacks())
    dropped = job.pick(job.mapping[key])
    job.mapping[key] = tuple(name for name in job.mapping[key] if name != dropped)
    return [key]


@fault("left-behind")
def a_layer_that_the_rollout_model_lacks(job):
    layer = job.pick(sorted({match[0] for key in job.mapped() if (match := re.match(r".*(layers|blocks)\.\d\.", key))}))
    job.remove([layer])


@fault("left-behind")
def a_tensor_that_the_rollout_model_lacks(job):
    job.remove([job.pick(job.mapped())])


@fault("left-behind")
def biases_that_the_rollout_model_lacks(job):
    kind = _without_indices(job.pick(job.mapped("bias$")))
    job.remove([key for key in job.mapped() if _without_indices(key) == kind])


@fault("left-behind", needs_ranks=True)
def a_part_that_one_rank_lacks(job):
    key = job.pick(job.mapped("o_proj|down_proj.weight|lm_head"))
    job.lacking = {other for other in job.parameters if other.startswith(key)}
    for other in job.lacking:
        del job.sent[job.rank][other]


@fault("shape-mismatch")
def a_rollout_tensor_of_another_shape(job):
    parameter = job.parameters[key := job.pick(job.mapped())]
    job.parameters[key] = parameter._replace(shape=(*parameter.shape[:-1], parameter.shape[-1] * 2))
    return [key]


# In the trainer


@fault("missing-in-trainer")
def a_tensor_that_the_trainer_lacks(job):
    del job.trainer[job.pick(job.trainer)]


@fault("missing-in-trainer")
def a_layer_or_an_expert_that_the_trainer_lacks(job):
    part = job.pick(
        sorted({match[0] for name in job.trainer if (match := re.match(r".*(layers|experts)\.\d\.", name))})
    )
    job.trainer = {name: array for name, array in job.trainer.items() if not name.startswith(part)}


@fault("left-behind")
def a_layer_or_an_expert_more_in_the_trainer(job):
    part = job.pick(sorted({match[0] for name in job.trainer if (match := re.match(r".*(layers|experts)\.1\.", name))}))
    more = {name.replace(part, f"{part[:-2]}9."): job.trainer[name].copy() for name in job.names(re.escape(part))}
    job.trainer |= more
    return list(more)


@fault("left-behind")
def an_extra_trained_tensor(job):
    name = job.pick(job.names()).rpartition(".")[0] + ".gain"
    job.trainer[name] = np.ones(4, np.float32)
    return [name]


@fault("left-behind")
def a_trained_tensor_that_sounds_like_an_excuse(job):
    module = job.pick(job.names(r"(layers|blocks)\.\d\..*norm")).rsplit(".", job.pick([1, 2]))[0]
    ending = job.pick(["score.weight", "critic.weight", "draft_gate.weight", "visual.weight", "act_scale"])
    job.trainer[name := f"{module}.{ending}"] = np.ones(4, np.float32)
    return [name]


@fault("shape-mismatch")
def a_trainer_tensor_of_another_shape(job):
    array = job.trainer[name := job.pick(job.trainer)]
    job.trainer[name] = np.delete(array, 0, job.pick(axis for axis in range(array.ndim) if array.shape[axis] > 1))


@fault("shape-mismatch")
def a_trainer_matrix_the_other_way_round(job):
    name = job.pick(name for name in job.names(r"(qkv|k|v)_proj\.weight|embed_tokens"))
    job.trainer[name] = job.trainer[name].T


@fault("shape-mismatch")
def one_ranks_checkpoint_for_the_whole(job):
    for name in job.names(r"o_proj\.weight|embed_tokens"):
        job.trainer[name] = np.split(job.trainer[name], 2)[0]


class Part(np.ndarray):
    """One rank's part of a tensor, marked as Paddle's parallel layers mark theirs."""

    is_distributed, split_axis = True, 0


@fault("")
def a_live_trainer_that_is_not_whole(job):
    name = job.pick(job.names(r"o_proj\.weight|embed_tokens|down_proj\.weight"))
    job.trainer[name] = np.split(job.trainer[name], 2)[0].view(Part)


def add_adapter(job):
    """To a square matrix. Returns its key, and what the adapter adds to it, as [in, out]."""
    key = job.pick(job.mapped(r"\d\.self_attn\.o_proj\.weight"))
    module = job.pick(job.names(re.escape(key.partition(".")[2]))).removesuffix(".weight")
    values = np.random.default_rng(job.dice.randrange(2**32))
    a, b = (values.standard_normal(shape, np.float32) for shape in ((job.model.hidden, 2), (2, job.model.hidden)))
    if job.exported_trainer:
        job.trainer |= {f"{module}.lora_A.weight": a.T, f"{module}.lora_B.weight": b.T}
    else:
        job.trainer |= {f"{module}.lora_A": a, f"{module}.lora_B": b}
    job.settings["trainer"] = {"lora_scaling": 2.0, "lora_merged": False}
    return key, 2 * a @ b


@fault("values-differ")
def the_frozen_base_of_a_lora_trainer(job):
    return [add_adapter(job)[0]]


@fault("")
def an_adapter_of_unknown_scaling(job):
    add_adapter(job)
    del job.settings["trainer"]


# In the sync


@fault("never-sent", loader="missing-in-trainer")
def a_tensor_not_sent(job):
    second_names = {key for key, parameter in job.parameters.items() if parameter.same_as}
    second_names |= {job.parameters[key].same_as for key in second_names}
    del job.received[key := job.pick(key for key in job.received if job.as_checkpoint or key not in second_names)]
    return None if job.as_checkpoint else [key]


@fault("never-sent", loader=None)
def a_scale_not_sent(job):
    del job.received[key := job.pick(key for key in job.received if "_scale" in key)]
    return [key]


@fault("never-sent", loader=None)
def nothing_sent_to_a_rank(job):
    job.received.clear()


@fault("unknown-to-rollout", loader="left-behind")
def a_name_that_nothing_takes(job):
    key = job.pick(job.received)
    job.received[name := f"{key}_ema"] = job.received[key].copy()
    return [name]


@fault("sent-mismatch", loader=None)
def sent_in_another_dtype(job):
    key = job.pick(job.received)
    job.received[key] = job.received[key].astype(np.float32).astype(np.float16)
    return [key]


@fault("sent-mismatch", loader="shape-mismatch")
def sent_in_another_shape(job):
    key = job.pick(job.received)
    job.received[key] = np.concatenate([job.received[key]] * 2, -1)
    return None if job.as_checkpoint else [key]


@fault("unreadable-by-receiver", loader=None)
def parts_saved_as_pickles(job):
    job.pickled = True


@fault("values-differ")
def a_tensor_of_the_step_before(job):
    key = job.pick(job.unquantized())
    return job.send(key, job.earlier.export[key] if job.as_checkpoint else job.earlier.parts[key][job.rank])


@fault("values-differ")
def zeros(job):
    return job.spoil("", np.zeros_like, where=np.any)


@fault("values-differ")
def one_wrong_value(job):
    def change(array):
        array = array.copy()
        array.flat[job.dice.randrange(array.size)] += 3
        return array

    return job.spoil("", change)


@fault("values-differ")
def a_nan(job):
    return job.spoil("norm", lambda array: np.concatenate([array[:-1], np.full(1, np.nan, array.dtype)]))


@fault("values-differ")
def another_layers_tensor(job):
    tensors = job.unquantized()
    key = job.pick(job.unquantized(r"layers\.1\."))
    return job.send(key, tensors[key.replace("layers.1.", "layers.2.")])


@fault("values-differ", loader=None)
def a_wrong_scale(job):
    scales = job.received[key := job.pick(key for key in job.received if "_scale" in key)].copy()
    scales.flat[job.dice.randrange(scales.size)] *= job.pick([0, 0.5, 2, -1])
    job.received[key] = scales
    return [key.partition("_scale")[0]]


@fault("halves-swapped", loader=None)
def up_before_gate(job):
    return job.spoil("up_gate_proj", lambda array: np.roll(array, array.shape[-1] // 2, -1))


@fault("values-differ", loader=None)
def gate_and_up_interleaved(job):
    return job.spoil("up_gate_proj", lambda array: np.stack(np.split(array, 2, -1), -1).reshape(array.shape))


@fault("qkv-order", loader=None)
def v_before_k(job):
    def change(array):
        q, k, v = np.split(array, np.array([-2, -1]) * job.model.hidden // 8, -1)
        return np.concatenate([q, v, k], -1)

    return job.spoil("qkv_proj", change)


@fault("experts-permuted", loader=None)
def experts_stacked_in_another_order(job):
    return job.spoil(
        r"experts\.\w+_weight", lambda stack: stack[list(job.pick(list(permutations(range(len(stack))))[1:]))]
    )


@fault("transposed")
def a_square_matrix_transposed(job):
    key = job.pick(job.unquantized(r"o_proj\.weight"))
    if job.as_checkpoint:
        return job.send(key, job.received[key].T)
    return job.send(key, np.split(job.model.trainer[key].T, job.model.size)[job.rank])


@fault("wrong-shard experts-permuted", loader=None, needs_ranks=True)
def another_ranks_part(job):
    other = job.pick(rank for rank in range(job.model.size) if rank != job.rank)
    key = job.pick(key for key, parts in job.model.parts.items() if not np.array_equal(parts[job.rank], parts[other]))
    return job.send(key, job.model.parts[key][other])


@fault("wrong-shard", loader=None)
def gate_and_up_cut_in_one_piece(job):
    key = job.pick(job.mapped(r"(mlp|shared_experts)\.up_gate_proj"))
    return job.send(key, np.split(job.model.trainer[job.mapping[key]], job.model.size, -1)[job.rank])
