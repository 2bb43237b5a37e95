"""One tensor, live or in a file: its shape and dtype, its values, its digest."""
