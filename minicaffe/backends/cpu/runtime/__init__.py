"""What every kernel stands on: the compiler, vectors, threads, memory and the tape of calls."""
