"""File systems that lack `fsync` or `flock`, or that replace no file while it is open."""

import errno
import fcntl
import os
import stat

import numpy as np
import pytest
from helpers import refused

import jaxharvest as jh
from jaxharvest._store import disk


def run(folder, batches=range(4), **options):
    jh.collect(lambda x: jh.sow(np.int32(x), "h"), batches, folder, **options)
    return [int(batch["h"]) for batch in jh.load(folder)]


def failing(code, original, when):
    def call(*args, **kwargs):
        if when(*args):
            raise OSError(code, os.strerror(code))
        return original(*args, **kwargs)

    return call


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.mark.parametrize(
    ("code", "when"),
    [
        (errno.EINVAL, is_folder),
        (errno.EBADF, is_folder),
        (errno.EACCES, is_folder),
        (errno.ENOTSUP, lambda _: True),
        (errno.ENOSYS, lambda _: True),
    ],
)
def test_no_way_to_flush(code, when, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(code, os.fsync, when))
    assert run(tmp_path) == [0, 1, 2, 3]


def test_a_flush_that_really_fails(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing(errno.EIO, os.fsync, is_folder))
        with pytest.raises(OSError, match="Input/output error"):
            run(tmp_path)
    assert run(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_no_locks_still_keeps_a_second_writer_out(code, tmp_path, monkeypatch):
    def source():
        yield 0
        with refused("Another writer", "delete .soft-lock"):
            run(tmp_path, resume=True)
        with monkeypatch.context() as patch, refused("Another writer"):  # From a host with locks.
            patch.setattr(fcntl, "flock", flock)
            run(tmp_path, resume=True)
        yield 1

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", failing(code, flock, lambda *_: True))
    assert run(tmp_path, source()) == [0, 1]
    assert run(tmp_path, resume=True) == [0, 1, 2, 3]


@pytest.mark.parametrize("busy", [{0}, {2}, {1, 2, 3, 4, 5, 6}])
@pytest.mark.parametrize("suffix", ["manifest.json", ".safetensors"])
def test_a_reader_that_has_a_file_open_for_a_while(suffix, busy, tmp_path, monkeypatch):
    tries = iter(range(99))
    when = lambda _, target: str(target).endswith(suffix) and next(tries) in busy  # noqa: E731
    monkeypatch.setattr(os, "replace", failing(errno.EACCES, os.replace, when))
    assert run(tmp_path) == [0, 1, 2, 3]


def test_a_reader_that_never_lets_go(tmp_path, monkeypatch):
    def source():
        when = lambda _, target: str(target).endswith("manifest.json")  # noqa: E731
        patch.setattr(os, "replace", failing(errno.EACCES, os.replace, when))
        yield from range(4)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "PATIENCE", 0.01)
        with refused("manifest.json cannot be replaced", "has it open", "`resume=True`"):
            run(tmp_path, source())
    assert len(list(tmp_path.glob("batch-*"))) == 4
    assert run(tmp_path, resume=True) == [0, 1, 2, 3]
