import pytest
import torch

from gamma_hloc.kernels import similarity

GPU = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("entries", [2**26, 2**15], ids=["whole", "blocks"])
def test_blockwise_nearest_neighbors_agree_with_the_reference(dtype, entries, monkeypatch):
    monkeypatch.setattr(similarity, "_GPU_BLOCK_ENTRIES", entries)
    generator = torch.Generator().manual_seed(0)
    descriptors = [torch.randn(count, 48, generator=generator).to(GPU, dtype) for count in (500, 333)]
    expected = similarity.find_nearest_neighbors_reference(*(x.float() for x in descriptors))
    torch.testing.assert_close(
        similarity.find_nearest_neighbors_blockwise(*descriptors, softmax=True), expected, atol=1e-3, rtol=1e-4
    )
    indices = similarity.find_nearest_indices(*(x.float()[None] for x in descriptors))
    assert all(torch.equal(actual[0], nearest.indices) for actual, nearest in zip(indices, expected, strict=True))
