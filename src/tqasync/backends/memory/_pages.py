"""Linux memory calls through ctypes: `mmap` cannot choose an address, or release the GIL."""

import ctypes
import errno
import mmap
import os
import sys

import numpy as np

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_RELEASE = mmap.MADV_REMOVE if sys.platform == "linux" else mmap.MADV_FREE
_POPULATE_READ = 22
_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create_memfd(name: str, size: int) -> int:
    """Create a file in memory, and return its descriptor.

    It calls the C library, since some Pythons, such as conda-forge's, lack `os.memfd_create`.
    """
    if not hasattr(_libc, "memfd_create"):
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), f"memfd_create: {os.strerror(code)}")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_anonymous(size: int) -> memoryview:
    """Map memory that has no file. Like a memfd's, its pages count only once they are touched."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_SHARED | _MAP_NORESERVE))


def round_to_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def map_over(pages: memoryview, descriptor: int, offset: int, sharing: int) -> None:
    """Map a file over these pages of an `mmap`, which later unmaps it along with the rest."""
    address, access = _address_of(pages), mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, len(pages), access, sharing | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def map_aligned(descriptor: int) -> memoryview:
    """Map all but the last `HUGE_PAGE` bytes of a file, shared, at a huge-page boundary."""
    region = memoryview(mmap.mmap(descriptor, 0))
    aligned = region[-_address_of(region) % HUGE_PAGE :][: len(region) - HUGE_PAGE]
    map_over(aligned, descriptor, 0, mmap.MAP_SHARED)
    return aligned


def populate(pages: memoryview) -> None:
    """Prefault pages for reading. An old kernel refuses, which only costs time."""
    _libc.madvise(_address_of(pages), len(pages), _POPULATE_READ)


def release(pages: memoryview) -> None:
    """Give shared pages back to the system, in every process that maps them.

    Their bytes are lost. Even a read of one makes it resident again.
    """
    _libc.madvise(_address_of(pages), len(pages), _RELEASE)


def make_huge(frame: memoryview) -> None:
    """Collapse one aligned frame of shared memory into a huge page, if the kernel will.

    No byte changes.
    """
    frame[0]  # the kernel joins only a frame that has a page
    _libc.madvise(_address_of(frame), len(frame), _COLLAPSE)


def _address_of(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
