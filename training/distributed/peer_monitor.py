"""Detection of a failed rank or a broken link, through an idle TCP connection from every rank to rank 0.

A launcher ends only the ranks of its own machine, NCCL notices a dead peer only after minutes, and a rank that prepares
a corpus waits in no collective at all. A connection closes as soon as its process dies, and the kernel's keep-alive
probes detect a broken link even while Python is busy.
"""

import ipaddress
import os
import selectors
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil
from torch.distributed import Store

KEEP_ALIVE_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4}
"""A link counts as broken after 5 + 4 x 3 seconds without a reply. TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE."""
EXIT_GRACE_SECONDS = 4
"""The time that a rank gets to exit with its own error message."""
CONNECT_TIMEOUT_SECONDS = 300


class PeerFailureMonitor:
    """A background thread that exits this process if a connection to another rank closes while `is_armed` is true."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self.is_armed = False
        if rank == 0:
            self.connections = accept_connections(store, world_size - 1)
        else:
            address = os.environ["MASTER_ADDR"], int(store.get("port"))
            self.connections = [socket.create_connection(address, CONNECT_TIMEOUT_SECONDS)]
        for connection in self.connections:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in KEEP_ALIVE_OPTIONS.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        # The ranks on rank 0's host may have connected over loopback. They use the address that other hosts reached.
        external = [str(address) for address in map(get_local_address, self.connections) if not address.is_loopback]
        if rank == 0:
            store.set("address", external[0] if external else "127.0.0.1")
        self.address = external[0] if external else store.get("address").decode()
        if hasattr(os, "register_at_fork"):  # a forked child would keep a dead rank's connections open
            os.register_at_fork(after_in_child=lambda: [connection.close() for connection in self.connections])
        if self.connections:
            threading.Thread(target=self.exit_on_disconnect, daemon=True).start()

    def find_network_interface(self) -> str | None:
        """Return the name of the network interface on which the other ranks reach this one."""
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, entries in interfaces if any(e.address == self.address for e in entries)), None)

    def exit_on_disconnect(self) -> None:
        """Block until a connection closes and the monitor is armed, then end all ranks."""
        with selectors.DefaultSelector() as selector:
            for connection in self.connections:
                selector.register(connection, selectors.EVENT_READ)
            selector.select()  # nothing is ever sent, so only a closed connection becomes readable
        while not self.is_armed:
            time.sleep(1)
        self.abort_all_ranks()
        time.sleep(EXIT_GRACE_SECONDS)
        print("error: a process of this run failed, or the network did. The same command resumes.", file=sys.stderr)
        os._exit(1)

    def abort_all_ranks(self) -> None:
        """Shut down the connections, which makes the monitor of every rank exit its process."""
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def accept_connections(store: Store, peer_count: int) -> list[socket.socket]:
    """Listen on a free port, publish it in `store`, and accept `peer_count` connections."""
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=peer_count, dualstack_ipv6=is_dual_stack) as server:
        server.settimeout(CONNECT_TIMEOUT_SECONDS)
        store.set("port", str(server.getsockname()[1]))
        return [server.accept()[0] for _ in range(peer_count)]


def get_local_address(connection: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the IP address of this end of a connection, as IPv4 if it is IPv4-mapped."""
    address = ipaddress.ip_address(connection.getsockname()[0])
    return getattr(address, "ipv4_mapped", None) or address
