"""Takes away root, and the system calls by which a program could reach the next one.

All of a sandbox's processes have one user, because bubblewrap without root can map no more.
"""

import ctypes
import errno
import os
import struct
from pathlib import Path

from adapters.warm.inside.scratch import writable

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_SET_PDEATHSIG, _SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 1, 4, 22, 38

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""Each one's column in the tables below, and its name in seccomp."""
_REFUSED = {
    # These change how the supervisor, and so every later program, is scheduled.
    "setpriority": (141, 140),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "ioprio_set": (251, 30),
    # These make things that outlive a process, or hold memory that is not counted as its own.
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    # These open large parts of the kernel, which no test needs.
    "ptrace": (101, 117),
    "syslog": (103, 116),
    "unshare": (272, 97),
    "setns": (308, 268),
    "perf_event_open": (298, 241),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_SOCKET, _CLONE, _PRLIMIT = (41, 198), (56, 220), (302, 261)
_CLONE3, _OTHER_ABI, _AF_UNIX, _CLONE_NEWUSER = 435, 0x40000000, 1, 0x10000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x50000 | errno.EPERM)
_UNKNOWN = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS)


class Filter:
    """Made once, so that each program's process has only to install it."""

    def __init__(self) -> None:
        steps = _steps()
        code = b"".join(struct.pack("HBBI", *step) for step in steps)
        self._code = ctypes.create_string_buffer(code)
        header = struct.pack("HP", len(steps), ctypes.addressof(self._code))
        self._header = ctypes.create_string_buffer(header)
        self._address = ctypes.addressof(self._header)

    def install(self) -> None:
        _set(_SET_SECCOMP, 2, self._address)


def refuse_the_host() -> None:
    """The supervisor kills every process and deletes every file in reach. None may be others'."""
    if os.getpid() != 1 or [path.name for path in Path("/proc").glob("[0-9]*")] != ["1"]:
        raise SystemExit("it shares its processes with the host")
    is_sealed = os.statvfs("/").f_flag & os.ST_RDONLY
    if not (
        is_sealed and all(f.is_mount() and not any(f.iterdir()) for f in map(Path, writable()))
    ):
        raise SystemExit("it shares its files with the host")


def give_up_root() -> None:
    """The kernel counts processes by user, across sandboxes, so each draws a user of its own."""
    Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getuid() == 0:
        ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
        count, first = max((min(int(count), 2**31), int(first)) for first, _, count in ranges)
        user = first + count - 1 - int.from_bytes(os.urandom(4), "big") % (count // 2 or 1)
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if os.getuid() == 0:
        raise SystemExit("it has no user other than root")
    _set(_SET_PDEATHSIG, 9)  # a change of user clears it
    _set(_SET_NO_NEW_PRIVS, 1)


def set_private(is_private: bool) -> None:
    """Whether this process's memory and files are closed to others of the same user."""
    _set(_SET_DUMPABLE, not is_private)


def file_in_memory() -> int:
    """Conda's Python has no `os.memfd_create`."""
    if (file := int(_libc.memfd_create(b"", 1))) < 0:  # 1 closes it on exec
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return file


def _set(option: int, value: int, address: int = 0) -> None:
    if _prctl(option, value, address, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _steps() -> list[tuple[int, int, int, int]]:
    """A seccomp program. Each step has an operation, two distances to jump, and a value."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise SystemExit(f"it runs on {' and '.join(_MACHINES)}, not on {machine}")
    column, name = _MACHINES[machine]
    steps = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, name), _UNKNOWN, (_LOAD, 0, 0, _NUMBER)]
    # A filter cannot read the flags of clone3. The C library then falls back on clone.
    steps += [(_IF_AT_LEAST, 0, 1, _OTHER_ABI), _UNKNOWN, (_IF_EQUAL, 0, 1, _CLONE3), _UNKNOWN]
    for numbers in _REFUSED.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    for numbers, is_allowed in (
        (_SOCKET, (_IF_EQUAL, 0, 1, _AF_UNIX)),
        (_CLONE, (_IF_ANY_BIT, 1, 0, _CLONE_NEWUSER)),
        (_PRLIMIT, (_IF_EQUAL, 0, 1, 0)),  # only its own limits
    ):
        steps += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        steps += [is_allowed, _ALLOW, _REFUSE]
    return [*steps, _ALLOW]
