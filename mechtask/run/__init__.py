"""`evaluate`: units of work, resuming, progress and workers."""
