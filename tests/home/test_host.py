import ctypes
import socket
import sys
import types

from stepwatch.home.paths import Home


def test_a_mac_finds_its_daemon_after_its_name_has_changed(monkeypatch, tmp_path):
    def file_on(name, hardware):
        library = types.SimpleNamespace(gethostuuid=lambda out, timeout: setattr(out, "raw", hardware) or 0)
        with monkeypatch.context() as mac:
            mac.setattr(sys, "platform", "darwin")
            mac.setattr(ctypes, "CDLL", lambda name: library)
            mac.setattr(socket, "gethostname", lambda: name)
            return Home(tmp_path).service_file("daemon", "json")

    assert file_on("laptop.local", b"one") == file_on("dhcp-17.campus", b"one") != file_on("laptop.local", b"two")
