"""The command line: parse arguments, call one function, print, set the exit code."""
