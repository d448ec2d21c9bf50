"""One module per primitive: its shape rule, portable form and derivative."""
