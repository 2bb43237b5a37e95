"""Building blocks on Paddle's own parallel layers, which decide each rank's shapes."""

from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel


def holder(**members):
    """A layer that is only its sublayers and parameters."""
    layer = nn.Layer()
    for name, member in members.items():
        setattr(layer, name, member)
    return layer


def parameter(*shape, dtype=None):
    return nn.Layer().create_parameter(shape, dtype=dtype, default_initializer=nn.initializer.Constant(0))


def norm(width):
    return holder(weight=parameter(width))


def column(inputs, outputs, *, bias=False, quantization=None):
    layer = meta_parallel.ColumnParallelLinear(inputs, outputs, has_bias=bias, gather_output=False)
    layer.weight.output_dim = True
    if bias:
        layer.bias.split_axis = 1  # FastDeploy's mark, though a bias has one axis
    return _quantized(layer) if quantization else layer


def row(inputs, outputs, *, quantization=None):
    layer = meta_parallel.RowParallelLinear(inputs, outputs, has_bias=False, input_is_parallel=True)
    layer.weight.output_dim = False
    return _quantized(layer) if quantization else layer


def _quantized(layer):
    inputs, outputs = layer.weight.shape
    layer.weight = parameter(outputs, inputs, dtype="int8")
    layer.weight_scale = parameter(outputs)
    return layer


def embedding(vocabulary, hidden):
    fleet.get_hybrid_communicate_group()  # fails unless fleet.init was called, at size 1 too
    return holder(embeddings=meta_parallel.VocabParallelEmbedding(-(-vocabulary // 64) * 64, hidden))


def experts(count, hidden, width, parallel):
    if parallel.expert_parallel_size > 1:
        count //= parallel.expert_parallel_size
    else:
        width //= parallel.tensor_parallel_size
    return holder(
        up_gate_proj_weight=parameter(count, hidden, 2 * width), down_proj_weight=parameter(count, width, hidden)
    )
