"""`native=`: stores executables in the file, for runtimes that have no compiler."""
