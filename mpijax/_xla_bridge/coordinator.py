"""Chooses the address at which rank 0 runs the coordinator service of ``jax.distributed``."""

import ipaddress
import os
import socket

from .._runtime.communicator import Comm, placements


def _resolves_to_network_address(host: str) -> bool:
    """Returns whether the name ``host`` resolves here to an address other than loopback."""
    try:
        return not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return False


def _interface_address() -> str | None:
    """Returns the IPv4 address of the first network interface that is not loopback, or None."""
    import psutil  # type: ignore[import-untyped]  # Few jobs need it, so the import waits.

    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family == socket.AF_INET and not ipaddress.ip_address(each.address).is_loopback:
                return each.address
    return None


def _bypass_proxy(host: str) -> None:
    """Exempts ``host`` from the site's web proxy, which gRPC would use but cannot reach the job."""
    variables = os.environ
    if any(name in variables for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = variables.get("no_grpc_proxy", variables.get("no_proxy"))
        variables["no_grpc_proxy"] = ",".join(filter(None, [exempt, host]))


def choose(comm: Comm) -> tuple[str, str | None]:
    """Chooses the coordinator's address. This function is collective over ``comm``.

    Rank 0's JAX_COORDINATOR_ADDRESS is used if it is set. Otherwise a job on one host uses
    loopback. A job on several hosts uses rank 0's host name, or the address of a network interface
    of rank 0 if some rank cannot resolve that name.

    Returns:
        The "host:port" to connect to, and the address for the service to bind. The second is None
        for JAX's default, and is the loopback address for a job on one host.
    """
    if given := comm.mpi.bcast(os.environ.get("JAX_COORDINATOR_ADDRESS")):
        return given, None
    host = placements[0].host
    is_local = all(placement.host == host for placement in placements)
    if is_local:
        host = "127.0.0.1"
    elif not all(
        comm.mpi.allgather(placements[comm.rank].host == host or _resolves_to_network_address(host))
    ):
        host = _interface_address() or host
    address = None
    if comm.rank == 0:
        with socket.create_server((host if is_local else "", 0)) as free:
            address = f"{host}:{free.getsockname()[1]}"
    address = comm.mpi.bcast(address)
    _bypass_proxy(address.rpartition(":")[0])
    return address, address if is_local else None
