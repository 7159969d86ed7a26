"""What the tests share: forked ranks and a transport that exposes ordering faults."""
