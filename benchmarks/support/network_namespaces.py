"""Two simulated hosts on one Linux machine: network namespaces, joined by a link that can be disconnected."""

import fcntl
import os
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

HOST_NAMES = "node-a", "node-b"
ADDRESSES = "10.77.0.1", "10.77.0.2"
TUNSETIFF = 0x400454CA
TUN_FLAGS = 0x1001  # IFF_TUN | IFF_NO_PI


def run_ip(arguments: str) -> None:
    """Run iproute2's `ip` command."""
    subprocess.run(["ip", *arguments.split()], check=True)


class TwoHostNetwork:
    """A context manager for the hosts. As on Debian and Ubuntu, each resolves its own name to 127.0.1.1.

    Packets pass through Python threads, which drop them silently while `is_connected` is False.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.is_connected = True
        self.namespaces = [f"inkmae{os.getpid()}{name[-1]}" for name in HOST_NAMES]

    def __enter__(self) -> Self:
        descriptors = [os.open("/dev/net/tun", os.O_RDWR) for _ in HOST_NAMES]
        for host, namespace in enumerate(self.namespaces):
            fcntl.ioctl(descriptors[host], TUNSETIFF, struct.pack("16sH22x", namespace.encode(), TUN_FLAGS))
            run_ip(f"netns add {namespace}")
            run_ip(f"link set {namespace} netns {namespace}")
            run_ip(f"-n {namespace} address add {ADDRESSES[host]}/24 dev {namespace}")
            run_ip(f"-n {namespace} link set lo up")
            run_ip(f"-n {namespace} link set {namespace} up")
            peer = 1 - host
            threading.Thread(
                target=self.forward_packets, args=(descriptors[host], descriptors[peer]), daemon=True
            ).start()
            entries = f"127.0.0.1 localhost\n127.0.1.1 {HOST_NAMES[host]}\n{ADDRESSES[peer]} {HOST_NAMES[peer]}\n"
            (self.directory / f"hosts-{host}").write_text(entries)
        (self.directory / "nsswitch.conf").write_text("hosts: files\n")
        return self

    def __exit__(self, *_: object) -> None:
        for namespace in self.namespaces:
            run_ip(f"netns delete {namespace}")

    def start_process(self, host: int, command: list) -> subprocess.Popen:
        """Start `command` on host 0 or 1, with that host's name and /etc/hosts."""
        setup = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/nsswitch.conf && shift 3'
        files = self.directory / f"hosts-{host}", self.directory / "nsswitch.conf"
        prefix = ["ip", "netns", "exec", self.namespaces[host], "unshare", "--uts", "--mount"]
        shell = ["sh", "-c", f'{setup} && exec "$@"', "-", HOST_NAMES[host], *files]
        environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        return subprocess.Popen([str(part) for part in (*prefix, *shell, *command)], env=environment)

    def forward_packets(self, source: int, destination: int) -> None:
        """Copy packets from one TUN descriptor to the other, until the namespace is deleted."""
        with suppress(OSError):
            while packet := os.read(source, 65536):
                if self.is_connected:
                    with suppress(OSError):  # the other interface is not up yet
                        os.write(destination, packet)
