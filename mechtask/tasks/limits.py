"""The largest inputs that are accepted. Past them the cause is nearly always a wrong column."""

MAX_FILE_BYTES = 2**30
MAX_WORKBOOK_BYTES = 200 * 2**20  # it is compressed
MAX_FIELD_CHARACTERS = 1_000_000
MAX_LABEL_CHARACTERS = 1_000
MAX_LABELS = 1_000
MAX_SHOTS = 10_000
