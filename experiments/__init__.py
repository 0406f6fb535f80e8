"""A script per experiment. Installed as `mechtask.experiments`, for `mechtask run NAME`."""
