"""Store, statistics, tables, plots and report. Needs no torch."""
