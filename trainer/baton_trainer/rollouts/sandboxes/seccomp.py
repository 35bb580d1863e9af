"""The system calls that a bubblewrap sandbox refuses, compiled by libseccomp."""

import ctypes
import errno
import functools
import socket
import tempfile

from baton_trainer.rollouts.sandboxes.base import SandboxUnavailable

# These answer "not implemented", on which programs use an older call.
_MISSING = (
    # Memory that belongs to no process and no folder, so that no limit would count it.
    *("memfd_create", "memfd_secret", "shmget", "msgget", "semget"),
    # The kernel's keyring, which is shared with the run.
    *("add_key", "request_key", "keyctl"),
    # Large parts of the kernel that ordinary programs do without.
    *("bpf", "io_uring_setup", "perf_event_open", "userfaultfd"),
    # A filter cannot read the flags of this one.
    "clone3",
)
_CLONE_NEWUSER = 0x10000000
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_GREATER = 6
_MASKED_EQUAL = 7


class _Condition(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (("index", ctypes.c_uint), ("operator", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@functools.cache
def compiled_filter() -> bytes:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise SandboxUnavailable("libseccomp is not installed; run apt-get install libseccomp2") from None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(name: str, code: int, *conditions: _Condition) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        array = (_Condition * len(conditions))(*conditions)
        if library.seccomp_rule_add_array(context, _FAIL_WITH | code, number, len(conditions), array):
            raise SandboxUnavailable(f"libseccomp does not know the system call {name}; install 2.5.2 or later")

    for name in _MISSING:
        refuse(name, errno.ENOSYS)
    # In a user namespace of its own, code could mount a file system without a limit.
    for name in ("clone", "unshare"):
        refuse(name, errno.EPERM, _Condition(0, _MASKED_EQUAL, _CLONE_NEWUSER, _CLONE_NEWUSER))
    # A network namespace does not confine every family: vsock reaches a virtual machine's host.
    refuse("socket", errno.EAFNOSUPPORT, _Condition(0, _GREATER, socket.AF_NETLINK, 0))
    with tempfile.TemporaryFile() as file:
        if library.seccomp_export_bpf(context, file.fileno()):
            raise SandboxUnavailable("libseccomp could not compile the filter")
        file.seek(0)
        return file.read()
