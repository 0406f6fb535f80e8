"""Options to calls. Imports torch only once the options have been read."""
