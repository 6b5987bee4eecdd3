"""Times gpucoco beside its peers. Run `python -m bench --help`."""
