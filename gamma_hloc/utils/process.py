"""Process-wide settings and error handling for commands. The library itself changes no global setting."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Callable

from gamma_hloc.utils.errors import InputError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def configure_allocator() -> None:
    """Make glibc retain freed blocks, in one arena for all threads.

    By default it unmaps large blocks immediately, so that every new tensor page-faults again.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 256), (_M_TOP_PAD, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes * 2**20)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def limit_kernel_cache() -> None:
    """oneDNN and torch cache a compiled kernel per input shape, and every warped view has a new shape."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def configure_garbage_collector() -> None:
    """Importing torch creates many long-lived objects, which the collector would traverse repeatedly and at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def run_command(command: Callable[[], object]) -> int:
    """Run with logging to stderr, and return an exit code. An InputError or OSError is printed as one line."""
    configure_allocator()
    limit_kernel_cache()
    configure_garbage_collector()
    os.environ.setdefault("GLOG_minloglevel", "2")  # hides COLMAP's progress messages, but not its errors
    logger = logging.getLogger("gamma_hloc")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        command()
    except (InputError, OSError) as error:
        print(
            "gamma-hloc: error:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error)), file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        print("gamma-hloc: interrupted; the same command resumes from here", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
