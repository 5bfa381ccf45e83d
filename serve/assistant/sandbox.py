"""Runs a model's code in bubblewrap: one process, with no network and none of the host's data."""

import errno
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile

from llm.errors import UserError, require

SECONDS, MEMORY_BYTES, FILE_BYTES, OUTPUT_BYTES = 5, 512 << 20, 16 << 20, 1 << 16
# With no capabilities, the code cannot raise these limits again.
PRELUDE = f"""
import resource, sys
for name, most in dict(AS={MEMORY_BYTES}, FSIZE={FILE_BYTES}, NOFILE=32, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
exec(compile(sys.stdin.read(), "code", "exec"), dict(__name__="__main__"))
"""
# System calls that would get around those limits or the namespaces: (x86-64, AArch64).
REFUSED = {
    "clone": (56, 220),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
FIRST_RECENT_CALL = 424  # Such as clone3 and io_uring. The C library does without them.


def python(code: str) -> str:
    """Run a Python program, and give what it prints. It has only the standard library."""
    with tempfile.TemporaryFile() as rules, tempfile.TemporaryFile() as output:
        rules.write(_seccomp_rules())
        rules.seek(0)
        try:
            status = subprocess.run(
                _command(rules.fileno()),
                input=code.encode(),
                stdout=output,
                stderr=output,
                pass_fds=[rules.fileno()],
                env={},
                timeout=SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            raise UserError(f"it was stopped after {SECONDS} seconds") from None
        output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0) if status else 0)
        text = output.read(OUTPUT_BYTES).decode(errors="replace")
    require(not status, text.strip().rpartition("\n")[2] or f"it ended with status {status}")
    return text


def require_sandbox() -> None:
    """There is no weaker way to fall back on."""
    usable = (
        sys.platform == "linux" and platform.machine() in ARCHITECTURES and shutil.which("bwrap")
    )
    require(usable, "--tools python needs Linux, with bubblewrap's bwrap on PATH")
    try:
        python("import decimal")
    except UserError as error:
        raise UserError(f"--tools python: the sandbox does not start here: {error}") from None


def _command(rules: int) -> list[str]:
    """Only the interpreter and the system's libraries can be seen, and only /tmp can be written."""
    interpreter, library = map(os.path.realpath, (sys.executable, sysconfig.get_path("stdlib")))
    shown = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", os.path.dirname(library), interpreter]
    hidden = [path for path in [f"{library}/site-packages"] if os.path.isdir(path)]
    return [
        str(shutil.which("bwrap")),
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--seccomp", str(rules), "--hostname", "sandbox"),
        *("--size", str(FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *(word for path in hidden for word in ("--tmpfs", path, "--remount-ro", path)),
        *("--remount-ro", "/", "--setenv", "LD_LIBRARY_PATH", os.path.dirname(library)),
        *(interpreter, "-I", "-S", "-u", "-X", "utf8", "-c", PRELUDE),
    ]


def _seccomp_rules() -> bytes:
    """A BPF program. A test is followed by a refusal, which it skips if the call is harmless."""
    load, equals, at_least, give, allowed, failed = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000, 0x50000
    column = list(ARCHITECTURES).index(platform.machine())
    denied, unknown = (give, 0, 0, failed | errno.EPERM), (give, 0, 0, failed | errno.ENOSYS)
    program = [(load, 0, 0, 4), (equals, 1, 0, ARCHITECTURES[platform.machine()]), denied]
    program += [(load, 0, 0, 0), (at_least, 0, 1, FIRST_RECENT_CALL), unknown]
    for number in filter(None, (numbers[column] for numbers in REFUSED.values())):
        program += [(equals, 0, 1, number), denied]
    return b"".join(struct.pack("HBBI", *step) for step in [*program, (give, 0, 0, allowed)])
