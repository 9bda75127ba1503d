"""The client's machinery: its connection, and how it writes, fetches and streams rows."""
