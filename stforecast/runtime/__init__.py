"""Devices, precision and collective operations between workers."""
