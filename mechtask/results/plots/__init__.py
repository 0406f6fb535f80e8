"""Figures of results and findings. They are made without pyplot, so they need no display."""
