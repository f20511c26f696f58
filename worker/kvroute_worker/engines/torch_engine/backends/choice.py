"""Starts the CUDA back end where it is wanted and passes its checks, and the plain one otherwise."""

import gc
import logging
import time

import torch

from kvroute_protocols.errors import UserError, first_line
from kvroute_worker.engines.torch_engine.backends.base import Backend, PagedModel, PassLimits, Span
from kvroute_worker.engines.torch_engine.backends.plain.backend import PlainBackend
from kvroute_worker.memory.pool import Pool

logger = logging.getLogger(__name__)


def start_backend(wanted: str, model: PagedModel, pool: Pool, limits: PassLimits) -> Backend:
    """Return the back end. Call this on the thread that will run it, while the pool holds nothing."""
    plain = PlainBackend(model, pool)
    if wanted == "plain" or (wanted == "auto" and pool.device.type != "cuda"):
        return plain
    try:
        return _start_cuda(model, pool, limits)
    except Exception as error:
        # Triton, a C compiler, torch.compile, the driver and the model's code can each fail in any way.
        logger.debug("The CUDA back end failed.", exc_info=True)
        reason = _reason(error)
    # Its graphs hold memory until their cycles are collected.
    gc.collect()
    try:
        torch.cuda.empty_cache()
        plain.forward([Span([0], 0, [0])], [(0, 0)]).cpu()
    except Exception as error:
        # After a bad address, CUDA refuses all further work from the process.
        raise UserError(
            f"The CUDA back end failed ({reason}), and left {pool.device} unusable ({first_line(error)}). "
            "Start again with --torch-backend plain."
        ) from error
    logger.warning("Using the plain back end on %s, since the CUDA one failed: %s.", pool.device, reason)
    return plain


def _start_cuda(model: PagedModel, pool: Pool, limits: PassLimits) -> Backend:
    """Return the CUDA back end once its kernels are compiled and have passed their checks."""
    # Only now, since it needs Triton.
    from kvroute_worker.engines.torch_engine.backends.cuda import checks, compiling
    from kvroute_worker.engines.torch_engine.backends.cuda.backend import CudaBackend

    started_s, backend = time.monotonic(), CudaBackend(model, pool, limits)
    shapes, on_gpu = backend.inputs.shapes, pool.device.type == "cuda"
    if on_gpu:
        compiling.keep_compiled_code()
    else:
        # The interpreter is slow, and has no graphs that could differ.
        shapes = [shapes[0], next(shape for shape in shapes if shape.mixed)]
    logger.info("Compiling and checking the kernels on %s. Later starts reuse what is compiled.", pool.device)
    checks.check_kernels(backend, shapes)
    try:
        backend.fuses_long_prefills = checks.check_long_prefills(backend)
    except Exception as error:
        logger.warning("Long prefills will be slower, since torch's attention failed: %s.", _reason(error))
    if on_gpu:
        logger.info("Compiling the model's layers.")
        backend.record_graphs()
    checks.check_passes(backend, shapes)
    took_s = time.monotonic() - started_s
    logger.info("The CUDA back end passed its checks on %s, after %.0f s.", pool.device, took_s)
    return backend


def _reason(error: Exception) -> str:
    """Return the innermost error's text. Triton's and torch's compilers wrap it in less useful ones."""
    inner = getattr(error, "inner_exception", None) or error.__cause__
    return _reason(inner) if isinstance(inner, Exception) else first_line(error)
