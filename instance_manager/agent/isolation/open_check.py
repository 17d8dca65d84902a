"""A program that tries to open each device node that it is given, and prints the error numbers.

A node that opens gets 0.
"""

import os
import sys


def _error_number(path: str) -> int:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno or -1
    return 0


if __name__ == "__main__":
    print(*map(_error_number, sys.argv[1:]))
