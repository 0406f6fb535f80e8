"""What is asked: task files, reading rows, and sampling."""
