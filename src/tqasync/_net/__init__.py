"""Addresses, sockets and HTTP: how tqasync's processes reach one another."""
