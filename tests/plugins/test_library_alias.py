"""A loaded library can be opened by a second name."""

import ctypes
import os

from fftconvert_plugins.library_alias import add_alias


def test_an_alias_resolves_symbols_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for name in ("libfirst_alias.so", "libsecond_alias.so", "libfirst_alias.so"):
        add_alias(name, "libc.so.6")
        assert ctypes.CDLL(name).getpid() == os.getpid()
    assert not list(tmp_path.iterdir())


def test_a_name_that_resolves_needs_no_stub(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    add_alias("libm.so.6", "libmissing.so")
    assert ctypes.CDLL("libm.so.6").cos
