import socket

import pytest

from xdapo.cluster import node


def test_rays_client_port_is_free_and_not_one_that_the_system_hands_out(monkeypatch):
    port = node._client_port("127.0.0.1")
    assert port < 32768  # where Linux's automatic ports begin
    monkeypatch.setattr(node, "_CLIENT_PORTS", [port] * 100)
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConnectionError):
        node._client_port("127.0.0.1")
