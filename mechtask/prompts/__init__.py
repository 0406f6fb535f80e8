"""Text to tokens with roles; selectors; prompt variants."""
