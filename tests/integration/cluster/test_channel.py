"""Both ends of a channel, as threads, on a real store. A proxy sees all that they ask of it."""

import selectors
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count

import psutil
import pytest
import torch

from xdapo.cluster.store import open_store, serve_store
from xdapo.cluster.weight_transfer import channel as channel_module
from xdapo.cluster.weight_transfer.channel import Channel
from xdapo.cluster.weight_transfer.stream import Manifest, receive_weights, send_weights

pytestmark = pytest.mark.timeout(60)

CPU = torch.device("cpu")
WEIGHTS = {"a": torch.arange(6.0), "b": torch.arange(4).view(2, 2)}
MANIFEST = Manifest({name: (tuple(w.shape), w.dtype) for name, w in WEIGHTS.items()}, 32)
SOON_S = 10  # far less than any timeout that is not meant to pass
GONE = "the engine is gone"

both_kinds = pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "broadcast"])


class Proxy:
    """Forwards connections to a port on loopback, and counts them and the bytes of requests."""

    def __init__(self, port):
        self.requested = self.connections = 0
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._is_open = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        while self._is_open:
            for key, _ in self._selector.select(0.02):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj.fileno() >= 0:
                    self._forward(key.fileobj, *key.data)

    def _accept(self):
        client, server = self._listener.accept()[0], socket.create_connection(self._target)
        for source, target in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(source, selectors.EVENT_READ, (target, source is client))
        self.connections += 1

    def _forward(self, source, target, is_request):
        with suppress(ConnectionError):
            if data := source.recv(65536):
                self.requested += len(data) * is_request
                target.sendall(data)
                return
        for end in (source, target):
            self._selector.unregister(end)
            end.close()
        self.connections -= 1

    def falls_silent(self):
        """Returns whether requests come, and then stop for a quarter of a second."""

        def is_silent():
            before = self.requested
            time.sleep(0.25)
            return 0 < before == self.requested

        return eventually(lambda: self.requested) and eventually(is_silent)

    def close(self):
        self._is_open = False
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()


class Cluster:
    """A store behind a proxy, and a thread for each end, as a rank and an engine each have."""

    def __init__(self):
        self.store, address = serve_store("127.0.0.1", 30)
        self.proxy = Proxy(address.port)
        self.address = replace(address, port=self.proxy.port)
        self.sender, self.receiver = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._numbers = count()

    def channel(self, is_shared, stall_s=30):
        return Channel(f"channel {next(self._numbers)}", is_shared, self.address, stall_s)

    def send(self, *channels):
        """Returns a future of the channels' errors."""
        arguments = WEIGHTS.items(), MANIFEST, list(channels), CPU, False
        return self.sender.submit(lambda: send_weights(*arguments)[1])

    def receive(self, channel):
        return self.receiver.submit(lambda: dict(receive_weights(MANIFEST, [channel], 0, CPU)))

    def sync(self, channel):
        sending, receiving = self.send(channel), self.receive(channel)
        assert sending.result(SOON_S) == {}
        torch.testing.assert_close(receiving.result(SOON_S), WEIGHTS)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    monkeypatch.setattr(channel_module, "_groups", {})
    cluster = Cluster()
    yield cluster
    cluster.proxy.close()  # which ends any wait
    cluster.sender.shutdown()
    cluster.receiver.shutdown()
    for thread in broadcast_threads():
        thread.join(SOON_S)
    open_store.cache_clear()


def broadcast_threads():
    return [thread for thread in threading.enumerate() if thread.name == "xdapo-channel"]


def eventually(condition):
    deadline = time.monotonic() + SOON_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@both_kinds
@pytest.mark.parametrize("first", ["send", "receive"])
def test_an_end_that_waits_for_its_peer_makes_no_requests(cluster, is_shared, first):
    channel = cluster.channel(is_shared)
    ends = {first: getattr(cluster, first)(channel)}
    assert cluster.proxy.falls_silent()
    assert not ends[first].done()
    second = "receive" if first == "send" else "send"
    ends[second] = getattr(cluster, second)(channel)
    assert ends["send"].result(SOON_S) == {}
    torch.testing.assert_close(ends["receive"].result(SOON_S), WEIGHTS)


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_broadcast_waits_with_no_requests_until_it_is_abandoned(cluster, rank, has_group):
    channel = cluster.channel(is_shared=False)
    if has_group:
        cluster.sync(channel)
    waiting = cluster.sender.submit(channel.broadcast, torch.zeros(8), rank)
    assert cluster.proxy.falls_silent()
    assert not waiting.done()
    channel.abandon(cluster.store)
    with pytest.raises(ConnectionError, match=GONE):
        waiting.result(SOON_S)
    if has_group:
        channel._close_group(1 - rank)  # as the peer's death does
        assert eventually(lambda: not broadcast_threads())


@both_kinds
def test_abandoning_wakes_both_ends_and_fails_every_later_wait(cluster, is_shared):
    sent_to, read_from = cluster.channel(is_shared), cluster.channel(is_shared)
    sending, receiving = cluster.send(sent_to), cluster.receive(read_from)
    assert cluster.proxy.falls_silent()
    for channel in (sent_to, read_from):
        channel.abandon(cluster.store)
    for sender, receiver in [
        (sending, receiving),
        (cluster.send(sent_to), cluster.receive(read_from)),
    ]:
        assert GONE in sender.result(SOON_S)[sent_to.name]
        with pytest.raises(ConnectionError, match=GONE):
            receiver.result(SOON_S)


def test_abandoning_between_any_two_of_the_senders_requests_ends_its_wait(cluster, monkeypatch):
    """The receiver asks for one bucket and dies, so only `abandon` can wake the sender."""
    connection = cluster.address.connect()

    class AbandonsBeforeRequest:
        def __init__(self, channel, number):
            self._channel, self._requests_left = channel, number

        def __getattr__(self, method):
            if self._requests_left == 0:
                self._channel.abandon(connection)
            self._requests_left -= 1
            return getattr(connection, method)

    # The first wait takes five requests, `full` one, and the second wait blocks in its second.
    for number in range(8):
        channel = cluster.channel(is_shared=True)
        connection.set(f"{channel.name}/want", "")
        store = AbandonsBeforeRequest(channel, number)
        monkeypatch.setattr(channel_module, "open_thread_store", lambda _, store=store: store)
        assert GONE in cluster.send(channel).result(SOON_S)[channel.name]


@both_kinds
@pytest.mark.parametrize("wants_a_bucket", [False, True])
def test_a_stalled_receiver_times_out_and_holds_up_no_other(cluster, is_shared, wants_a_bucket):
    stalled, healthy = cluster.channel(is_shared, stall_s=0.25), cluster.channel(is_shared)
    if wants_a_bucket:
        cluster.receiver.submit(stalled.signal_peer, "want").result()
    sending, receiving = cluster.send(stalled, healthy), cluster.receive(healthy)
    [(name, error)] = sending.result(SOON_S).items()
    assert name == stalled.name
    assert "stalled for 0.25 s" in error
    torch.testing.assert_close(receiving.result(SOON_S), WEIGHTS)
    assert eventually(lambda: not broadcast_threads())


@both_kinds
def test_a_stall_limit_may_be_too_long_to_ever_pass(cluster, is_shared):
    channel = cluster.channel(is_shared, stall_s=1e30)
    sending, receiving = cluster.send(channel), cluster.receive(channel)
    assert sending.result(SOON_S) == {}
    torch.testing.assert_close(receiving.result(SOON_S), WEIGHTS)


def test_losing_the_store_wakes_both_ends(cluster):
    sent_to, read_from = cluster.channel(is_shared=True), cluster.channel(is_shared=True)
    sending, receiving = cluster.send(sent_to), cluster.receive(read_from)
    assert cluster.proxy.falls_silent()
    del cluster.store  # as the launcher's death does
    assert "DistNetworkError" in sending.result(SOON_S)[sent_to.name]
    with pytest.raises(torch.distributed.DistNetworkError):
        receiving.result(SOON_S)


def test_a_wait_leaves_the_shared_connection_to_its_other_users(cluster):
    shared = open_store(cluster.address)
    cluster.send(cluster.channel(is_shared=True))
    assert cluster.proxy.falls_silent()
    assert cluster.receiver.submit(shared.add, "counter", 1).result(SOON_S) == 1


@both_kinds
def test_syncs_and_restarts_leave_no_threads_connections_or_keys_behind(cluster, is_shared):
    def held():
        return psutil.Process().num_threads(), cluster.proxy.connections

    cluster.sync(channel := cluster.channel(is_shared))
    threads, connections = held()
    for _ in range(4):
        keys = cluster.store.num_keys()
        for _ in range(4):
            cluster.sync(channel)
        assert cluster.store.num_keys() <= keys + 2  # each end may leave its last broadcast's
        channel.abandon(cluster.store)  # an engine dies between syncs, and another replaces it
        cluster.store.num_keys()  # a round trip, since `set` has no reply
        cluster.sync(channel := cluster.channel(is_shared))
    assert eventually(lambda: held()[0] <= threads and held()[1] <= connections), held()
