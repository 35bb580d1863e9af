"""Refuses every look-up and connection that Python would make beyond this machine, before it is made.

Libraries often swallow such an error, so each attempt is also written to the file that `ATTEMPTS` names, if it is set.
Sockets that compiled code opens (gRPC, gloo, ZeroMQ) are not seen here.
"""

import ipaddress
import os
import socket
import sys
from pathlib import Path

ATTEMPTS = "SIMULATED_CARD_OUTSIDE_ATTEMPTS"


def keep_to_loopback():
    sys.addaudithook(_check)


def is_local(host):
    name = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def _check(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if is_local(host):
        return
    if ATTEMPTS in os.environ:
        with Path(os.environ[ATTEMPTS]).open("a") as attempts:
            attempts.write(f"{host}\n")
    raise PermissionError(f"the simulated card makes no outside connection, and {host} was asked for")
