"""What the tests share: forked ranks, their devices and transports, and plain oracles."""
