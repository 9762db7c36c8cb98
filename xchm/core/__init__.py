"""What every other package shares: grids, files, servers, threads and checks of arguments."""
