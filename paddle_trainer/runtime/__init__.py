"""What tracing shares with the program in one process: signals, descriptors, threads, the stack and the exit.

Each module uses one of them in a way that the program cannot trip over. They need only the standard library.
"""
