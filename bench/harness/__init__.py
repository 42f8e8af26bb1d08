"""The code behind `compare`."""
