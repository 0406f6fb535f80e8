"""The report: tables, claims and figures made from stored results."""
