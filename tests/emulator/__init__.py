"""Runs the real templates on a CPU. docs/contributing.md says what it checks and what it cannot show."""

from tests.emulator.device import Emulator, EmulatorError, forget_warm_calls, install

__all__ = ["Emulator", "EmulatorError", "forget_warm_calls", "install"]
