"""The package's files as they were when it was imported. An upgrade can replace them afterwards."""

import os


def source_files() -> dict[str, tuple[int, int]]:
    """The size and the time of each, by its path."""
    found = {}
    for folder, _, names in os.walk(os.path.dirname(__file__)):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            about = os.stat(path)
            found[path] = about.st_size, about.st_ctime_ns
    return found


AT_IMPORT = source_files()
