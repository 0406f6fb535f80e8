"""Shared prefixes, batches and readouts. Knows no experiment."""
