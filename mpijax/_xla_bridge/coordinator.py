"""Chooses the address at which rank 0 serves ``jax.distributed``."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct

from .._runtime.communicator import Comm, placements

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def _leads_elsewhere(host: str) -> bool:
    try:
        return not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return False


def _interface_address() -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = struct.pack("40s", name.encode())
                answer = fcntl.ioctl(any_socket, _GET_INTERFACE_ADDRESS, request)
                if not (address := ipaddress.ip_address(answer[20:24])).is_loopback:
                    return str(address)
    return None


def _bypass_proxy(host: str) -> None:
    """gRPC would go through a site's web proxy, which cannot reach the job."""
    variables = os.environ
    if any(name in variables for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = variables.get("no_grpc_proxy", variables.get("no_proxy"))
        variables["no_grpc_proxy"] = ",".join(filter(None, [exempt, host]))


def choose(comm: Comm) -> tuple[str, str | None]:
    """Collective. Gives the address to connect to, and the one to bind if that is narrower."""
    if given := comm.mpi.bcast(os.environ.get("JAX_COORDINATOR_ADDRESS")):
        return given, None
    host = placements[0].host
    is_local = all(placement.host == host for placement in placements)
    if is_local:
        host = "127.0.0.1"
    elif not all(comm.mpi.allgather(placements[comm.rank].host == host or _leads_elsewhere(host))):
        host = _interface_address() or host
    address = None
    if comm.rank == 0:
        with socket.create_server((host if is_local else "", 0)) as free:
            address = f"{host}:{free.getsockname()[1]}"
    address = comm.mpi.bcast(address)
    _bypass_proxy(address.rpartition(":")[0])
    return address, address if is_local else None
