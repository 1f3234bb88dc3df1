"""Put a set of finished files in place, even if the process that wrote them is killed meanwhile.

No file system renames several files at once. So the list of renames goes to a small process in a session of its own,
which does nothing until it has the whole list, and which a kill of its parent does not reach. That process runs this
file as a script, which is why the file imports nothing of lowcast and as little else as it can.
"""

import marshal
import os
import sys

_READY = b"ready"


def put_in_place(removals: list[str], renames: dict[str, str]) -> str | None:
    """Remove some files, and then rename others. Return what went wrong, as the path and the cause, or None."""
    if len(removals) + len(renames) <= 1 or not _is_plain_python():
        return _apply(removals, renames)
    from subprocess import DEVNULL, PIPE, Popen

    command = [sys.executable, "-I", "-S", __file__]
    try:
        child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
    except OSError:  # a limit on processes or memory must not cost the finished outputs
        return _apply(removals, renames)
    with child:
        assert child.stdin is not None and child.stdout is not None
        if child.stdout.read(len(_READY)) != _READY:  # as when this file lies in a zip archive
            return _apply(removals, renames)
        try:
            child.stdin.write(marshal.dumps((removals, renames)))
        finally:
            child.stdin.close()
        try:
            failure = os.fsdecode(child.stdout.read())
        finally:
            child.wait()  # even after Ctrl-C, since the caller goes on to remove what was not renamed
    if child.returncode:
        return f"{', '.join(renames.values())}: the process that renames them was stopped"
    return failure or None


def _is_plain_python() -> bool:
    """Where Python is frozen or embedded, `sys.executable` is the host program, which must not be started again."""
    name = os.path.basename(sys.executable or "")  # noqa: PTH119
    return name.lower().startswith("python") and not getattr(sys, "frozen", False)


def _apply(removals: list[str], renames: dict[str, str]) -> str | None:
    try:
        for path in removals:
            if os.path.lexists(path):
                os.unlink(path)  # noqa: PTH108
        for finished, path in renames.items():
            os.replace(finished, path)  # noqa: PTH105
    except OSError as error:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    return None


if __name__ == "__main__":
    os.write(1, _READY)
    # A list that was cut short does not load, and then nothing is touched.
    os.write(1, os.fsencode(_apply(*marshal.loads(sys.stdin.buffer.read())) or ""))
