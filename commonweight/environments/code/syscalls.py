"""The system calls that a sandboxed program may make. Any other fails with EPERM.

The kernel exempts root from its limit on processes, and counts memory and CPU time for each process alone. With no way
to start a process or thread, one process's limits are the whole sandbox's, whoever runs it.
"""

import ctypes
import errno
import os
from functools import cache

_ALLOWED = (
    "execve exit exit_group wait4 arch_prctl set_tid_address set_robust_list rseq futex restart_syscall",
    "brk mmap munmap mremap mprotect madvise",
    "open openat close close_range read readv pread64 write writev lseek dup dup2 dup3 pipe pipe2 fcntl ioctl",
    "stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir",
    "poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait",
    "socketpair getsockname getsockopt sendto recvfrom",  # asyncio's loop wakes itself through a socket pair
    "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack tgkill alarm setitimer pause",
    "clock_gettime clock_getres gettimeofday time times nanosleep clock_nanosleep sched_yield sched_getaffinity",
    "getpid getppid gettid getuid geteuid getgid getegid getrandom getrusage getrlimit prlimit64 uname sysinfo",
)
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


@cache
def seccomp_filter() -> bytes:
    """Compiled by libseccomp for this architecture. Raises `OSError` if it can't be."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.EPERM))
    try:
        for name in " ".join(_ALLOWED).split():
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0:  # no architecture has them all
                _check(library.seccomp_rule_add_array(context, _ALLOW, number, 0, None))
        with open(os.memfd_create("filter"), "rb") as file:
            _check(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _check(status: int) -> None:
    if status < 0:
        raise OSError(-status, f"libseccomp: {os.strerror(-status)}")
