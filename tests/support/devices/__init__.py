"""The devices that tests run on: the CPU, the simulated device of tests/support/simulator, and a GPU."""
