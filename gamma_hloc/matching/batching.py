"""Dynamic batching of concurrent calls, so that per-pair code stays sequential while a GPU processes batches."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor, nn

_CUDA_BATCH_SIZE = 4  # the number of worker threads of a job


class _Request(NamedTuple):
    inputs: tuple[Tensor, ...]
    outputs: Future[tuple[Tensor, ...]]

    @property
    def signature(self) -> list[tuple[torch.Size, torch.dtype]]:
        return [(x.shape, x.dtype) for x in self.inputs]


class DynamicBatcher(nn.Module):
    """Wraps a module that maps tensors to a tuple of tensors, all with batch size 1.

    No call is delayed to fill a batch: calls with equal shapes that arrive during one batch form the next. Every batch
    is padded to `batch_size`, so that a pair's rounding errors do not depend on the number of concurrent calls.
    """

    def __init__(self, module: nn.Module, batch_size: int = 0) -> None:
        """A `batch_size` of 0 selects the device's default."""
        super().__init__()
        self.module, self.batch_size = module, batch_size
        self._pending: list[_Request] = []
        self._lock = threading.Lock()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch_size = self.batch_size or (_CUDA_BATCH_SIZE if inputs[0].is_cuda else 1)
        if batch_size == 1:
            return self.module(*inputs)
        request = _Request(inputs, Future())
        self._pending.append(request)
        with self._lock:
            if not request.outputs.done():
                self._run_batch(self._dequeue_batch(request, batch_size), batch_size)
        return request.outputs.result()

    def _dequeue_batch(self, request: _Request, batch_size: int) -> list[_Request]:
        requests = [
            request,
            *(other for other in self._pending[:] if other is not request and other.signature == request.signature),
        ][:batch_size]
        for other in requests:  # by identity, since tensors have no boolean equality; other threads only append
            del self._pending[[pending is other for pending in self._pending].index(True)]
        return requests

    def _run_batch(self, requests: list[_Request], batch_size: int) -> None:
        padded = [other.inputs for other in requests + requests[:1] * (batch_size - len(requests))]
        try:
            outputs = self.module(*map(torch.cat, zip(*padded, strict=True)))
        except BaseException as error:
            for other in requests:
                other.outputs.set_exception(error)
        else:
            for index, other in enumerate(requests):
                other.outputs.set_result(tuple(x[index : index + 1] for x in outputs))
