"""Tasks that a worker process can import."""

import os
import time


def report_process_id(parent_id, marker_path, child_exits, item):
    """Return `item` and the process ID. From item 10 on, the parent waits until a child has taken an item."""
    if os.getpid() != parent_id:
        marker_path.touch()
        if child_exits:
            os._exit(3)
    deadline = time.monotonic() + 200
    while item >= 10 and not marker_path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return item, os.getpid()
