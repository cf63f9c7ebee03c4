"""Our connection to the store, through a proxy on loopback that closes connections as a firewall would."""

import select
import socket
import threading
from contextlib import suppress

import pytest
import torch.distributed as dist

from lightning_safe.distributed import connection as connection_module
from lightning_safe.distributed.connection import Connection, StoreLost


class Proxy:
    def __init__(self, port):
        self.listener, self.ends = socket.create_server(("127.0.0.1", 0)), []
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.ends.append(near)
                for pair in (near, far), (far, near):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)

    def hang_up(self):
        for end in self.ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("store_lives", [True, False])
def test_a_closed_idle_connection_is_a_lost_store_only_if_nothing_listens(cpu, store_lives):
    def program():
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        proxy = Proxy(server.port)
        store = dist.TCPStore("127.0.0.1", proxy.listener.getsockname()[1])
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        connection = Connection("test")
        connection.add("count", 1)
        if not store_lives:
            proxy.listener.shutdown(socket.SHUT_RDWR)
        proxy.hang_up()
        select.select([connection._idle], [], [], 60)
        try:
            return connection.add("count", 1)
        except StoreLost as lost:
            return "closed" if lost.closed else "cut off"

    assert cpu.run(program).healthy() == (2 if store_lives else "closed")


def test_a_store_that_fails_a_request_just_before_it_stops_listening_has_closed(cpu):
    def program():
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        proxy = Proxy(server.port)
        store = dist.TCPStore("127.0.0.1", proxy.listener.getsockname()[1])
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        connection = Connection("test")
        connection.add("count", 1)
        proxy.ends[-1].shutdown(socket.SHUT_RDWR)
        connection_module.sleep = lambda _: proxy.listener.shutdown(socket.SHUT_RDWR)
        with pytest.raises(StoreLost) as lost:
            connection.add("count", 1)
        return lost.value.closed

    assert cpu.run(program).healthy()
