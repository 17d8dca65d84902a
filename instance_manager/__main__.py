"""The `gim` program."""

import gc
import os
import signal


def main() -> None:
    # Loading takes most of a short command's time, and Ctrl-C there would print a traceback.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    # Loading makes little garbage, so a short command never looks for any. Daemons lower this.
    gc.set_threshold(100_000)
    from instance_manager.cli import main as cli

    signal.signal(signal.SIGINT, usual)
    cli.main()


if __name__ == "__main__":
    main()
