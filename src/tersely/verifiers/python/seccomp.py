"""The system calls that sandboxed code may not make, as the BPF program that bubblewrap loads."""

import errno
import struct

# By machine: its number in <linux/audit.h>, and its column in the tables below.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_Calls = dict[str, tuple[int, int | None]]

_CLONE, _CLONE3 = (56, 220), (435, 435)
_DENIED: _Calls = {
    # With one process, the limits on memory and time are limits on the whole.
    "fork": (57, None), "vfork": (58, None), "unshare": (272, 97),
    # These hold memory that the limit does not count.
    "memfd_create": (319, 279), "memfd_secret": (447, 447), "shmget": (29, 194), "semget": (64, 190),
    "msgget": (68, 186), "mq_open": (240, 180),
    # These reach bubblewrap's own process, or parts of the kernel that have no namespace.
    "ptrace": (101, 117), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438), "socket": (41, 198),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219), "bpf": (321, 280),
    "io_uring_setup": (425, 425),
}  # fmt: skip
# These succeed and do nothing. Under root, the code owns the machine's /dev/null, and could lock it.
_IGNORED: _Calls = {
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
}  # fmt: skip

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_HAS_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_CLONE_THREAD, _X32_CALLS = 0x00010000, 0x40000000


def build_filter(machine: str) -> bytes:
    architecture, column = MACHINES[machine]
    deny, allow = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
    # An instruction is (operation, lines to skip if true, lines to skip if false, operand).
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), deny]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for calls, action in ((_DENIED, deny), (_IGNORED, (_RETURN, 0, 0, _FAIL_WITH | 0))):
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += [(_IF_EQUAL, 0, 1, number), action]
    # A filter cannot read clone3's flags. On ENOSYS the C library starts its threads with clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3[column]), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)]
    program += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    program += [(_IF_HAS_BITS, 1, 0, _CLONE_THREAD), deny, allow]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
