"""The Protocol and the request records of each operation. Import them from its own module."""
