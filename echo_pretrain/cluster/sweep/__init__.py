"""A search over config keys on Ray Tune. Read definition, space, ledger, driver, tuning, trial, results."""
