"""The quantizers, and reading their codes back. Paddle's own quantizer is the reference for wint8 and wint4."""

import sys

import numpy as np
import pytest
from rules.values.reference_sync import FLOAT8, in_fp8, paddle_quantized
from rules.values.tiny_models import BFLOAT16

from snapshot import SnapshotError
from snapshot.sending.quantizers import quantize
from snapshot.verify.quantized import received_quantized

LARGEST = {"wint8": 127, "wint4": 7}
WHOLE = (slice(0, 16), slice(0, 64))
methods = pytest.mark.parametrize("method", LARGEST)


def weights(outputs=16, inputs=64, dtype=BFLOAT16):
    return np.random.default_rng(0).normal(0, 0.02, (outputs, inputs)).astype(dtype)


def wrong_places(codes, scales, method, wanted):
    received = received_quantized(codes, scales.astype(np.float32), method, (16, 64))
    return np.argwhere(received._disagrees(WHOLE, received.numbers(WHOLE), wanted)).tolist()


def whole_numbers(method, shape=(16, 64)):
    """Each row reaches the largest code, so its scale is 1 and its codes are these numbers."""
    numbers = np.random.default_rng(0).integers(-LARGEST[method], LARGEST[method] + 1, shape)
    numbers[:, 5] = LARGEST[method]
    return numbers


@methods
@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90])
def test_unpacking_undoes_paddles_packing(method, arch):
    for shape in [(16, 64), (32, 64), (48, 128), (64, 64), (80, 192), (128, 704), (1040, 320)]:
        numbers = whole_numbers(method, shape)
        codes, scales = paddle_quantized(numbers.T.astype(BFLOAT16), method, arch)
        assert (received_quantized(codes, scales.astype(np.float32), method, None, arch).stored == numbers).all()


@methods
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_integers_are_paddles_own_bytes(method, dtype):
    matrix = weights(48, 128, np.float32)
    wanted = paddle_quantized(matrix.T.astype(dtype), method)
    for found, expected in zip(quantize(matrix, method, None, np.dtype(dtype).name), wanted, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_fp8_is_that_of_the_independent_sender():
    matrix = weights(20, 30)
    matrix[:8, :12] = 0
    wanted = in_fp8({"proj.weight": matrix.T}, (8, 12))
    codes, scales = quantize(matrix, "block_wise_fp8", (8, 12), "float32")
    assert (codes.dtype, scales.dtype) == (FLOAT8, np.float32)
    wanted["proj.weight_scale_inv"][0, 0] = 1  # what FastDeploy gives a block of zeros
    np.testing.assert_allclose(scales, wanted["proj.weight_scale_inv"], rtol=1e-6)
    # One multiplies where the other divides, which can tip a tie.
    steps = np.abs(codes.view(np.uint8).astype(int) - wanted["proj.weight"].view(np.uint8))
    assert steps.max() <= 1
    assert steps.mean() < 0.02


@pytest.mark.parametrize("largest", [2.0**-20, 2.0**-125])
def test_a_small_fp8_block_has_no_floor_under_its_scale(largest):
    matrix = np.full((16, 64), largest, np.float32)
    codes, scales = quantize(matrix, "block_wise_fp8", (16, 64), "float32")
    np.testing.assert_allclose(codes.astype(np.float64) * scales, matrix, rtol=1e-6)
    assert not wrong_places(codes, scales, "block_wise_fp8", matrix)


@methods
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_both_of_paddles_ways_to_round_agree_with_the_weight(method, dtype):
    matrix = (weights(dtype=np.float32) * np.logspace(-12, 6, 16)[:, None]).astype(dtype)
    matrix[3] = 0
    narrow = matrix.astype(BFLOAT16)
    codes, scales = paddle_quantized(narrow.T, method)
    assert not wrong_places(codes, scales, method, matrix)
    # The GPU kernel divides by the row's largest magnitude, not by the rounded scale.
    ranges = np.abs(narrow.astype(np.float32)).max(axis=1, keepdims=True).clip(1e-30)
    numbers = np.round(narrow.astype(np.float32) / ranges * LARGEST[method])
    assert not wrong_places(paddle_quantized(numbers.T.astype(BFLOAT16), method)[0], scales, method, matrix)


@methods
@pytest.mark.parametrize(("off", "wrong"), [(0.49, []), (0.56, [[9, 41]])])
def test_integers_may_be_half_a_step_off_and_no_more(method, off, wrong):
    numbers = whole_numbers(method).astype(np.float32)
    numbers[9, 41] = 2
    codes, scales = paddle_quantized(numbers.T.astype(BFLOAT16), method)
    numbers[9, 41] += off
    assert wrong_places(codes, scales, method, numbers) == wrong


@methods
def test_the_largest_integer_may_not_be_two_steps_off(method):
    numbers = whole_numbers(method).astype(BFLOAT16)
    codes, scales = paddle_quantized(numbers.T, method)
    numbers[9, 5] -= 2
    assert wrong_places(codes, scales, method, numbers) == [[9, 5]]


@pytest.mark.parametrize(("code", "step"), [(288, 32), (1.125, 0.125), (3 * 2.0**-9, 2.0**-9)])
@pytest.mark.parametrize(("off", "wrong"), [(0.49, []), (1.1, [[9, 41]])])
def test_fp8_may_be_half_a_step_off_but_not_a_whole_one(code, step, off, wrong):
    numbers = np.full((16, 64), 448, np.float32)
    numbers[9, 41] = code
    codes = numbers.astype(FLOAT8)
    numbers[9, 41] += off * step
    assert wrong_places(codes, np.ones((1, 1)), "block_wise_fp8", numbers) == wrong


@methods
@pytest.mark.parametrize("factor", [2, 1000])
def test_an_oversized_scale_excuses_no_lost_precision(method, factor):
    numbers = whole_numbers(method).astype(np.float32)
    codes, scales = paddle_quantized(numbers.T.astype(BFLOAT16), method)
    received = received_quantized(codes, scales.astype(np.float32), method, None)
    assert (received.stored == numbers).all()
    # Paddle packs only rows that reach the largest code. Packing is a reordering, so round the packed codes.
    middle = LARGEST[method] + 1
    halves = [codes.view(np.uint8)] if method == "wint8" else [codes.view(np.uint8) & 15, codes.view(np.uint8) >> 4]
    coarse = [(np.round((half.astype(int) - middle) / factor) + middle).astype(np.uint8) for half in halves]
    packed = sum(half << 4 * place for place, half in enumerate(coarse)).view(np.int8)
    assert len({row for row, _ in wrong_places(packed, scales.astype(np.float32) * factor, method, numbers)}) == 16


@pytest.mark.parametrize(
    ("shape", "arch", "cause"),
    [((64, 32), 80, "has 32 inputs"), ((8, 64), 80, "and 8 outputs"), ((16, 64), 70, "not for 70")],
)
def test_what_has_no_known_packing_is_refused(shape, arch, cause):
    with pytest.raises(SnapshotError, match=cause):
        quantize(weights(*shape), "wint8", None, "bfloat16", arch=arch)
    with pytest.raises(SnapshotError, match=f"cannot compare: .*{cause}"):
        received_quantized(np.zeros(shape, np.int8), np.ones(shape[0], np.float32), "wint8", None, arch)


@pytest.mark.parametrize("method", [*LARGEST, "block_wise_fp8"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(method, value):
    matrix = weights()
    matrix[7, 7] = value
    with pytest.raises(SnapshotError, match="NaN or infinity"):
        quantize(matrix, method, (8, 8), "bfloat16")


def test_without_paddle(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(SnapshotError, match="pip install paddlepaddle"):
        quantize(weights(), "wint4", None, "bfloat16")
