"""Textual's driver for Linux and macOS, made to outlive input that is not UTF-8."""

from textual.drivers.linux_driver import LinuxDriver


class TolerantDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        while True:
            try:
                return super().run_input_thread()
            except UnicodeDecodeError:
                self._app.notify(
                    "That input is not UTF-8, and was left out. Set the terminal to UTF-8.",
                    severity="error",
                )
