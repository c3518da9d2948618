"""The formats that an export can write, one to a file."""
