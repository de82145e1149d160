"""The doctor's check of installed versions."""

from importlib import metadata

from xdapo.doctor import machine


def test_a_version_outside_its_range_is_named(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda x: "2.3.1" if x == "torch" else version(x))
    ok, detail = machine.check_versions()
    assert not ok and detail.startswith("torch 2.3.1 is outside")
