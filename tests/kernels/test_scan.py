import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.kernels.scan import scan_reference, selective_scan
from gamma_hloc.utils.errors import InputError

GPU = "cuda" if torch.cuda.is_available() else "cpu"


def assert_agrees(backend, device, batch, length, channels, states, step_size=1.0):
    generator = torch.Generator().manual_seed(length)
    u, step, weights = torch.randn(3, batch, length, channels, generator=generator)
    b, c = torch.randn(2, batch, length, states, generator=generator)
    inputs = u, step.abs() * step_size, -torch.randn(channels, states, generator=generator).exp(), b, c
    results = []
    for scan, dtype in ((lambda *x: selective_scan(*x, backend), torch.float32), (scan_reference, torch.float64)):
        leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
        y = scan(*leaves)
        results.append([y, *torch.autograd.grad((y * weights.to(y)).sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            actual.double(), expected, rtol=1e-3, atol=2e-5 * float(expected.detach().abs().max()) + 1e-6
        )


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 300), st.integers(1, 16), st.sampled_from([1e-3, 1, 100]))
def test_numba_agrees_with_the_reference(batch, length, channels, states, step_size):
    assert_agrees("numba", "cpu", batch, length, channels, states, step_size)


def test_numba_agrees_on_a_long_sequence_in_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_agrees("numba", "cpu", 2, 600, 256, 16, 0.01)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(1, 1, 16, 16), (2, 9, 21, 5)])
def test_triton_agrees_with_the_reference(shape):
    pytest.importorskip("triton")
    assert_agrees("triton", GPU, *shape)


@pytest.mark.skipif(GPU == "cpu", reason="mamba-ssm's kernel needs a GPU")
def test_mamba_ssm_agrees_with_the_reference():
    pytest.importorskip("mamba_ssm")
    assert_agrees("mamba_ssm", GPU, 2, 32, 64, 16)


def test_mamba_ssm_on_the_cpu_raises_an_input_error():
    x = torch.ones(1, 2, 4)
    with pytest.raises(InputError, match="CUDA"):
        selective_scan(x, x, -torch.ones(4, 4), x, x, "mamba_ssm")
