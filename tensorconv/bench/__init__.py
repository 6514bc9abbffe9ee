"""Times tensorconv beside each baseline that is installed: `python -m tensorconv.bench`."""
