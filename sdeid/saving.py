"""Write files so that a crash or a full disk never leaves half of one."""

from pathlib import Path


def write_whole(path: Path, content: bytes | str) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
