"""Fast ways to run and to train the networks. They take arrays only."""
