"""The world, its groups, and the ways in which bytes get from rank to rank."""
