"""The paper's conditions, probes, and what goes beyond."""
