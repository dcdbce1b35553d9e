"""The checks of `threadledger doctor`."""
