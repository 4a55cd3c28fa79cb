"""Studies: variants of one config, each run with several seeds and compared."""
