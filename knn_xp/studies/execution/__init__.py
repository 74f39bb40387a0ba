"""Running a task to its end: in chunks, on threads or executors, with checkpoints."""
