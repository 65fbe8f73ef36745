"""A checksum for each page of an array of bytes, so that a reader verifies only what it reads.

It is a multilinear hash: the page's 32-bit words, times fixed random weights, summed modulo 2**64.
Any given change leaves the upper half of that sum alone with a chance of about 2**-32, and a flip
of one bit never does. NumPy sums all pages in one call, without the GIL. A CRC would take a Python
call for each page, and twice the time. Stores hold these sums, so they must stay as they are.
"""

import hashlib

import numpy as np

PAGE = 4096
DIGITS = 8  # Of a page's checksum, in hexadecimal.
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"jaxharvest").digest(2 * PAGE), "<u8").copy()
_PAIRED = _WEIGHTS - np.append(np.uint64(0), _WEIGHTS[:-1] << np.uint64(32))


def page_count(size: int) -> int:
    return -(-size // PAGE)


def checksums(data: np.ndarray) -> bytes:
    """The digits for each page of contiguous bytes. A short last page counts as ending in zeros."""
    cut = data.size - data.size % PAGE
    last = np.zeros(PAGE * (cut < data.size), np.uint8)
    last[: data.size - cut] = data[cut:]
    words = (pages.view("<u4").reshape(-1, PAGE // 4) for pages in (data[:cut], last))
    sums = np.concatenate([_weighted_sums(pages) for pages in words])
    return (sums >> 32).astype(">u4").tobytes().hex().encode()


def _weighted_sums(words: np.ndarray) -> np.ndarray:
    """`words @ _WEIGHTS`, in half the time, since no word is cast to 64 bits.

    Each word is read together with the next as one 64-bit number. That counts the next word too,
    with 2**32 times the first's weight, which `_PAIRED` takes off the next word's own weight.
    """
    even = np.einsum("ij,j->i", words.view("<u8"), _PAIRED[::2].copy())
    odd = np.einsum("ij,j->i", words[:, 1:-1].view("<u8"), _PAIRED[1:-1:2].copy())
    return even + odd + words[:, -1] * _PAIRED[-1:]


def pages_of(starts: np.ndarray, length: int) -> np.ndarray:
    """The sorted pages that some runs of bytes touch, all of one length."""
    breaks = np.flatnonzero(np.diff(starts) != length)  # Runs that adjoin count as one.
    first = starts[np.append(0, breaks + 1)] // PAGE
    end = (starts[np.append(breaks, -1)] + length - 1) // PAGE + 1
    counts = end - first
    return np.unique(np.repeat(end - counts.cumsum(), counts) + np.arange(counts.sum()))
