"""Addresses and listening sockets. Nothing here listens on every interface, or guesses a port."""

import ipaddress
import os
import socket
from typing import TYPE_CHECKING

import psutil

from megatron_polygrpo.base.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str:
    """This machine's IPv4 address on the route to `host`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError as error:
            raise UserError(f"There is no IPv4 route to {host}: {error}") from None
        return probe.getsockname()[0]


def use_interface_of(address: str) -> None:
    """Left alone, gloo listens wherever the host's name resolves. Between nodes NCCL knows best."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if ipaddress.ip_address(address).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def listening_store(address: str) -> TCPStore:
    """On a port that the kernel picks. Given no socket, torch would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
